"""`jaxllm bench`"""

import os
import tempfile
from pathlib import Path
from typing import Any

import click
import jax

from jaxllm import devices, progress
from jaxllm.checkpoint.load import load
from jaxllm.config.model import Config
from jaxllm.config.named_shapes import SHAPES
from jaxllm.engine.options import EngineOptions
from jaxllm.entrypoints.cli import flags
from jaxllm.evaluation import ceilings, speed
from jaxllm.evaluation.profile import seconds_by_kind
from jaxllm.models.params import init, quantization_of
from pallas_kernels.backends import default_device

NO_GRAPHS = f"--{devices.GRAPHS}="


@flags.add(flags.without(flags.LOADING, "adapter"), flags.SAMPLING, flags.ENGINE)
@click.command(epilog=f"MODEL is a checkpoint, or random weights: {', '.join(SHAPES)}.")
@click.argument("model")
@click.option(
    "--batch-size",
    type=flags.POSITIVE,
    multiple=True,
    help="Sequences at a time, 1 by default. May be repeated.",
)
@click.option(
    "--prompt-len", type=flags.POSITIVE, default=1024, help="Random tokens in each prompt."
)
@click.option("--repeats", type=flags.POSITIVE, default=3, help="Timed runs; the median counts.")
@click.option(
    "--profile",
    type=Path,
    metavar="DIR",
    help="Trace one more run of each batch size into this folder. On a GPU, add it up by op.",
)
def bench(
    model: str,
    batch_size: tuple[int, ...],
    prompt_len: int,
    repeats: int,
    profile: Path | None,
    quiet: bool,
    **given: Any,
) -> None:
    """Time generation end to end, beside the ceilings of the device.

    It generates 128 tokens, unless --max-new-tokens says otherwise.
    """
    if profile:  # kernels in a graph lose their names in a trace; XLA reads this as JAX first runs
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {NO_GRAPHS}".strip()
    loading, sampling = flags.loading(given), flags.sampling(given)
    engine = flags.engine(given, quiet)
    new_tokens = sampling.pop("max_new_tokens", 128)
    if profile:
        _check_writable(profile)
    if model.lower() in SHAPES and not Path(model).is_dir():
        how = {name: loading.get(name) for name in ("dtype", "mesh", "quantize")}
        params = init(Config.named(model.lower()), jax.random.key(0), **how)
    else:
        params = load(model, **loading, progress=not quiet)
    context = engine.get("max_seq_len", params.config.context_length)
    if prompt_len + new_tokens > context:
        raise ValueError(
            f"--prompt-len {prompt_len} and {new_tokens} new tokens exceed the context of {context}"
        )
    slot_bytes = EngineOptions(**engine).for_target(params).cache_specs(params)[0].bytes_per_slot
    with progress.task("Measuring the ceilings", None, not quiet):
        bandwidth, flops = ceilings.read_bytes_per_second(), ceilings.flops_per_second(params.dtype)
    count = params.mesh.size if params.mesh else 1
    bandwidth, flops = count * bandwidth, count * flops
    where = (f"{count} x " if count > 1 else "") + default_device().device_kind
    weights = f" with {kind} weights" if (kind := quantization_of(params)) else ""
    print(f"{model}, {params.dtype}{weights}, on {where}, JAX {jax.__version__}")
    print(f"ceilings: reading {bandwidth / 1e9:,.0f} GB/s, matmuls {flops / 1e9:,.0f} GFLOP/s")
    if profile and not devices.on_cpu():
        print("--profile turns CUDA graphs off, so these rates may be lower than usual")
    if engine.get("sparse") or engine.get("draft"):
        print("decode's ceiling is that of dense attention without drafts")

    for size in batch_size or [1]:
        with progress.task(f"Compiling, checking and timing batch {size}", None, not quiet):
            found = speed.measure(
                params, size, prompt_len, new_tokens, sampling, engine, repeats, profile
            )
        step_bytes = speed.decode_bytes(params, slot_bytes, size, prompt_len + new_tokens / 2)
        print(f"batch {size}, {prompt_len} tokens in, {new_tokens} out")
        print(f"  checked   logprobs within {found.logprob_error:.2g} of forward")
        _rate("prefill", found.prefill, flops / speed.prefill_flops(params, prompt_len))
        _rate("decode", found.decode, size * bandwidth / step_bytes)
        if "draft" in engine:
            accepted, drafted = found.stats.accepted_tokens, found.stats.drafted_tokens
            rate = accepted / max(drafted, 1)
            print(f"  drafts    {accepted} of {drafted} accepted ({rate:.0%}), on random prompts")
        print(f"  generate  {found.generate:10,.1f} new tokens/s over the whole call", flush=True)
        if profile:
            newest = max(profile.rglob("*.xplane.pb"), key=lambda path: path.stat().st_mtime_ns)
            print(f"  profile   {newest.parent}")
            kinds = seconds_by_kind(jax.profiler.ProfileData.from_file(str(newest)))
            for op, seconds in kinds.items():
                print(f"    {op:13}{1000 * seconds:10,.1f} ms {seconds / sum(kinds.values()):6.1%}")
            if not kinds:
                print("    only a GPU's trace tells the time of each kind of op")


def _check_writable(folder: Path) -> None:
    if folder.is_file():
        raise NotADirectoryError(f"--profile cannot write to {folder}: it is a file, not a folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"--profile cannot write to the folder {folder}: {error.strerror}") from None


def _rate(name: str, rate: float | None, ceiling: float) -> None:
    if rate is None:
        print(f"  {name:9} not timed: too few steps served the whole batch; raise --max-new-tokens")
    else:
        print(
            f"  {name:9} {rate:10,.1f} tokens/s, "
            f"{rate / ceiling:.0%} of the ceiling of {ceiling:,.0f}"
        )
