"""Times jaxllm and vLLM on the same requests and machine, with random weights.

python benchmarks/beside_vllm.py [--model llama-3.1-8b] [--work mixed] [--engine jaxllm]
                                [--batch-invariant]

Each flag may be repeated, and by default everything runs. An engine gets a new process for each
model, and its default settings. vLLM must be installed beside jaxllm.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jaxllm
from jaxllm.checkpoint.hf_config import from_hf, to_hf

LLAMA_8B = jaxllm.Config.named("llama-3.1-8b")
GEMMA_12B = from_hf(
    {"model_type": "gemma4_unified_text", "num_hidden_layers": 48, "final_logit_softcapping": 30.0}
    | {"hidden_size": 3840, "intermediate_size": 15_360, "num_attention_heads": 16}
    | {"num_key_value_heads": 8, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
)


class Model(NamedTuple):
    config: jaxllm.Config
    quantize: Any
    workloads: tuple[str, ...]  # the first one meets a process that has compiled nothing
    batch_invariant: bool = False


named = jaxllm.Config.named
BATCHES = ("batch-1", "batch-16", "batch-64")
SHARING = ("groups", "small-groups", "questions")
MODELS = {
    "llama-3.1-8b": Model(LLAMA_8B, None, ("mixed", *BATCHES, "8k-prompt", "32k-prompt", *SHARING)),
    "llama-3.1-8b-w8a8": Model(LLAMA_8B, "w8a8", ("batch-1", "batch-32", "8k-prompt")),
    "llama-3.1-8b-int4": Model(LLAMA_8B, "int4", ("batch-1", "batch-16", "batch-32", "8k-prompt")),
    "llama-3.1-8b-fp8": Model(LLAMA_8B, "fp8", ("batch-1", "8k-prompt")),
    "llama-3.2-1b": Model(named("llama-3.2-1b"), None, ("batch-1", "batch-64")),
    "qwen3-1.7b": Model(named("qwen3-1.7b"), None, ("batch-1", "batch-64", "rl")),
    "qwen3-30b-a3b": Model(named("qwen3-30b-a3b"), None, ("batch-1", "batch-16")),
    "qwen3.5-9b": Model(named("qwen3.5-9b"), None, ("batch-1", "batch-64", "8k-prompt")),
    "gemma-4-12b": Model(GEMMA_12B, None, ("batch-1", "batch-64", "8k-prompt")),
}
# jaxllm's int4 in vLLM's terms. What vLLM calls fp8 is w8a8.
INT4_WEIGHTS = {"num_bits": 4, "symmetric": False, "strategy": "group", "group_size": 128}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {
        "group_0": {"targets": ["Linear"], "weights": INT4_WEIGHTS | {"type": "int"}}
    },
    "ignore": ["lm_head"],
}


class Workload(NamedTuple):
    prompt_lens: list[int]
    output_lens: list[int]
    counts: str  # whose rate is reported: the "decode" steps', the "prompt"'s or all the "output"'s
    temperature: float = 0
    top_p: float = 1
    n: int = 1
    document: int = 0  # tokens with which all prompts begin
    repeats: int = 1  # adjacent requests that have one prompt

    def prompts(self, rng: np.random.Generator, vocab_size: int) -> list[list[int]]:
        document = rng.integers(vocab_size, size=self.document).tolist()
        own = [rng.integers(vocab_size, size=n).tolist() for n in self.prompt_lens]
        return [document + own[index - index % self.repeats] for index in range(len(own))]


def lognormal(seed: int, median: int, most: int) -> list[int]:
    drawn = np.random.default_rng(seed).lognormal(np.log(median), 0.9, 1000)
    return drawn.clip(4, most).astype(int).tolist()


WORKLOADS = {
    **{f"batch-{n}": Workload([1024] * n, [257] * n, "decode") for n in (1, 16, 32, 64)},
    "8k-prompt": Workload([8192], [1], "prompt"),
    "32k-prompt": Workload([32_768], [1], "prompt"),
    "mixed": Workload(lognormal(0, 150, 2048), lognormal(1, 170, 1024), "output", 0.8, 0.95),
    "groups": Workload([8192] * 4, [257] * 4, "output", temperature=1, n=32),
    "small-groups": Workload([2048] * 16, [257] * 16, "output", temperature=1, n=8),
    "questions": Workload([32] * 64, [257] * 64, "output", temperature=1, document=32_768),
    "rl": Workload([256] * 256, lognormal(2, 400, 2048)[:256], "output", temperature=1, repeats=8),
}

# Takes the prompts, and returns the length of each output.
type Generate = Callable[[list[list[int]], Workload], list[int]]


def load_jaxllm(model: Model) -> jaxllm.Params:
    if model.config.moe:  # its weights alone take more than the 75% that JAX 0.11 may use
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.92")
    import jax

    jax.config.update("jax_enable_compilation_cache", False)
    params = jaxllm.init(model.config, jax.random.key(0), quantize=model.quantize)
    return jax.block_until_ready(params)


def start_jaxllm(model: Model) -> Generate:
    params = load_jaxllm(model)

    def generate(prompts: list[list[int]], work: Workload) -> list[int]:
        each = [jaxllm.Sampling(max_new_tokens=count) for count in work.output_lens]
        shared = {"temperature": work.temperature, "top_p": work.top_p, "ignore_eos": True}
        shared["batch_invariant"] = model.batch_invariant
        done = jaxllm.generate(params, prompts, sampling=each, n=work.n, **shared)
        return [len(sample.token_ids) for sample in done]

    return generate


def start_rollout(model: Model) -> Generate:
    """For the workloads whose prompts and outputs all have one length."""
    params = load_jaxllm(model)
    import jax

    def generate(prompts: list[list[int]], work: Workload) -> list[int]:
        inputs = np.array(prompts), np.array(work.prompt_lens), jax.random.key(0)
        shared: dict[str, Any] = {"temperature": work.temperature, "n": work.n, "ignore_eos": True}
        shared["batch_invariant"] = model.batch_invariant
        out = jaxllm.rollout(params, *inputs, max_new_tokens=work.output_lens[0], **shared)
        return out.lengths.tolist()

    return generate


class RandomWeights:
    """Runs in vLLM's worker, whose dummy weights are too small to tell the experts apart."""

    model_runner: Any

    def randomize(self) -> None:
        for weight in self.model_runner.get_model().parameters():
            weight.data.normal_(0, 0.02) if weight.ndim > 1 else weight.data.fill_(1)


def load_vllm(model: Model, **options: Any) -> Any:
    os.environ["VLLM_BATCH_INVARIANT"] = str(int(model.batch_invariant))
    import vllm

    with tempfile.TemporaryDirectory() as folder:
        config = to_hf(model.config) | {"torch_dtype": "bfloat16"}
        if config["model_type"] == "gemma4_unified_text":  # or it would run transformers' layers
            config |= {"architectures": ["Gemma4ForCausalLM"], "model_type": "gemma4_text"}
        if model.config.delta_net:  # as in the published configs, and as in jaxllm
            config["mamba_ssm_dtype"] = "float32"
        if model.quantize == "int4":
            config["quantization_config"] = INT4
        if model.quantize == "w8a8":
            options["quantization"] = "fp8"
        if model.config.moe:
            options["worker_extension_cls"] = "beside_vllm.RandomWeights"
        (Path(folder) / "config.json").write_text(json.dumps(config))
        llm = vllm.LLM(folder, load_format="dummy", skip_tokenizer_init=True, **options)
    if model.config.moe:
        llm.collective_rpc("randomize")
    return llm


def start_vllm(model: Model) -> Generate:
    llm = load_vllm(model)
    import vllm

    def generate(prompts: list[list[int]], work: Workload) -> list[int]:
        shared = {"temperature": work.temperature, "top_p": work.top_p, "ignore_eos": True}
        each = [vllm.SamplingParams(max_tokens=n, n=work.n, **shared) for n in work.output_lens]
        outputs = llm.generate([{"prompt_token_ids": p} for p in prompts], each, use_tqdm=False)
        return [len(sample.token_ids) for output in outputs for sample in output.outputs]

    return generate


ENGINES = {"jaxllm": start_jaxllm, "vllm": start_vllm, "rollout": start_rollout}
COMPARED = ["jaxllm", "vllm"]


def rate(generate: Generate, name: str, vocab_size: int, compiles: bool) -> tuple[float, str]:
    """Tokens per second, and how long the calls took."""
    work, rng = WORKLOADS[name], np.random.default_rng(list(WORKLOADS).index(name))

    def seconds(most_tokens: int = 2**31) -> float:
        """Every call has new prompts, so that no prefix is cached."""
        cut = work._replace(output_lens=[min(n, most_tokens) for n in work.output_lens])
        prompts = work.prompts(rng, vocab_size)
        start = time.perf_counter()
        lengths = generate(prompts, cut)
        spent = time.perf_counter() - start
        if lengths != np.repeat(cut.output_lens, work.n).tolist():
            raise AssertionError("a request was cut short")
        return spent

    first = seconds() if compiles else seconds(most_tokens=4)  # vLLM compiles as it starts
    later = statistics.median(seconds() for _ in range(1 if work.counts == "output" else 3))
    calls = f"{later:.3f} s" + (f", the first {first:.1f} s" if compiles else "")
    if work.counts == "decode":
        seconds(most_tokens=1)
        prefill = statistics.median(seconds(most_tokens=1) for _ in range(3))
        tokens = sum(work.output_lens) - len(work.output_lens)
        return tokens / (later - prefill), f"{calls}, for one token {prefill:.3f} s"
    tokens = sum(work.prompt_lens) if work.counts == "prompt" else work.n * sum(work.output_lens)
    return tokens / later, calls


def measure(engine: str, model: str, workloads: list[str], invariant: bool) -> dict[str, float]:
    generate, rates = ENGINES[engine](MODELS[model]._replace(batch_invariant=invariant)), {}
    for name in workloads:
        rates[name], calls = rate(generate, name, MODELS[model].config.vocab_size, engine != "vllm")
        print(f"{model}, {name}, {engine}: {rates[name]:,.1f} tokens/s ({calls})", flush=True)
    return rates


def in_new_process(*task: Any) -> dict[str, float]:
    """Either engine takes most of the GPU's memory, and keeps it until its process ends."""
    with tempfile.NamedTemporaryFile() as result:
        command = [sys.executable, __file__, "--task", json.dumps([task, result.name])]
        subprocess.run(command, check=True)
        return json.load(result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, choices in (("--model", MODELS), ("--work", WORKLOADS), ("--engine", ENGINES)):
        parser.add_argument(flag, choices=choices, action="append")
    parser.add_argument("--batch-invariant", action="store_true")
    parser.add_argument("--task", type=json.loads, help=argparse.SUPPRESS)
    args, table = parser.parse_args(), []
    if args.task:
        Path(args.task[1]).write_text(json.dumps(measure(*args.task[0])))
        return
    for model in args.model or MODELS:
        if args.model and (others := set(args.work or ()) - set(MODELS[model].workloads)):
            print(f"{model} has no workload {', '.join(others)}", file=sys.stderr)
        names = [name for name in MODELS[model].workloads if name in (args.work or WORKLOADS)]
        engines = args.engine or COMPARED
        if MODELS[model].quantize == "fp8" and "vllm" in engines:
            print(f"{model} is not timed in vLLM, whose fp8 is w8a8", file=sys.stderr)
            engines = [engine for engine in engines if engine != "vllm"]
        task = model, names, args.batch_invariant
        found = {engine: in_new_process(engine, *task) for engine in engines if names}
        for name in names if found.keys() >= set(COMPARED) else ():
            theirs, ours = found["vllm"][name], found["jaxllm"][name]
            table.append(
                f"| {model} | {name} | {theirs:,.1f} | {ours:,.1f} | {ours / theirs:.2f} |"
            )
    if table:
        print("| Model | Work | vLLM | jaxllm | Ratio |", "|---" * 5 + "|", *table, sep="\n")


if __name__ == "__main__":
    main()
