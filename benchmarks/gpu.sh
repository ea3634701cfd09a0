#!/usr/bin/env bash
# Runs the GPU's tests and benchmarks one at a time, each under a time limit and into a log.
# A step that passes its limit leaves its Python stacks there, and the others still run.
#
#   bash benchmarks/gpu.sh LOGS CUT [STEP...]
#
# LOGS is a folder to write to, and CUT one from cut.py. Both are relative to the checkout.
# The steps beside FlashInfer, vLLM and torch need those, and so run only when they are named.
set -uo pipefail
cd "$(dirname "$0")/.."
usage="usage: bash benchmarks/gpu.sh LOGS CUT [STEP...]"
logs=${1:?$usage} cut=${2:?$usage}
shift 2

limited() { timeout --signal=ABRT --kill-after=5 "$@"; }
measure() { XLA_CLIENT_MEM_FRACTION=0.95 limited "$1" python "${@:2}"; }
bench() { measure 400 -m jaxllm bench llama-3.1-8b -q "$@"; }
gpu_tests() { limited "$1" python -m pytest -v -m gpu tests "${@:2}"; }

# Compiling takes most of the time, so the tests share the GPU and skip XLA's tuning.
step_tests() {
  XLA_PYTHON_CLIENT_PREALLOCATE=false XLA_FLAGS=--xla_gpu_autotune_level=0 OMP_NUM_THREADS=1 \
    gpu_tests 600 -k 'not two_billion' -n auto --maxprocesses 14 --dist load --maxschedchunk 1
}
step_large_tests() { XLA_PYTHON_CLIENT_ALLOCATOR=platform gpu_tests 300 -k two_billion; }
step_attention() { measure 300 benchmarks/attention.py; }
step_attention_gradient() { measure 400 benchmarks/attention_gradient.py; }
step_training() { measure 1200 benchmarks/training.py; }
step_library() { measure 200 benchmarks/library.py; }
step_accuracy() { measure 200 benchmarks/accuracy.py "$cut"; }
step_flashinfer() {
  XLA_PYTHON_CLIENT_PREALLOCATE=false limited 1200 python benchmarks/beside_flashinfer.py
}
step_vllm() { limited 3000 python benchmarks/beside_vllm.py; }
step_generate() { bench --batch-size 1 --batch-size 64; }
step_sampled() { bench --batch-size 64 --temperature 0.8 --top-p 0.95; }
step_quantized() { bench --quantize w8a8 && bench --quantize int4; }
step_long_prompt() { bench --prompt-len 8192; }
step_starting() { measure 600 benchmarks/starting.py; }
step_interfaces() { measure 900 benchmarks/interfaces.py; }
step_rollout() { measure 900 benchmarks/rollout.py --real "$cut"; }
step_engine() { measure 600 benchmarks/engine.py; }
step_speculation() { measure 300 benchmarks/speculation_gpu.py dflash; }
step_sparse_kernels() { measure 400 benchmarks/sparse_kernels.py; }
step_sparse() { measure 1200 benchmarks/sparse.py; }
step_evict_every() { measure 500 benchmarks/evict_every.py; }
step_adaptive() { measure 600 benchmarks/adaptive.py; }
step_invariance() { measure 900 benchmarks/invariance.py "$cut"; }
step_step_costs() { measure 300 benchmarks/step_costs.py; }
step_latent() { measure 400 -m jaxllm bench deepseek-v2-lite -q --batch-size 64; }
step_serve() { measure 500 benchmarks/serve.py "$cut"; }

known="tests large_tests attention library accuracy generate sampled quantized"
known+=" long_prompt starting interfaces rollout engine speculation sparse_kernels sparse evict_every"
known+=" adaptive invariance step_costs latent serve"
by_name="flashinfer vllm attention_gradient training"
for step in "$@"; do
  [[ " $known $by_name " == *" $step "* ]] || { echo "No step '$step'. The steps: $known $by_name" >&2; exit 2; }
done
[[ -f $cut/config.json ]] || { echo "$cut is not a folder from benchmarks/cut.py" >&2; exit 2; }
python -c 'import jax; exit(getattr(jax.devices()[0], "compute_capability", None) != "9.0")' ||
  { echo "JAX finds no Hopper GPU" >&2; exit 2; }

export PYTHONFAULTHANDLER=1 PYTHONUNBUFFERED=1
ulimit -c 0
mkdir -p "$logs" || exit 2
status=0
for step in ${*:-$known}; do
  SECONDS=0
  "step_$step" >"$logs/$step.log" 2>&1
  case $? in
    0) outcome=passed ;;
    124 | 137) outcome="was stopped" status=1 ;;
    *) outcome=failed status=1 ;;
  esac
  echo "== $step $outcome after $SECONDS s"
  tail -n 15 "$logs/$step.log"
done
exit $status
