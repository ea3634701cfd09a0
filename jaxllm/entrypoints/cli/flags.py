"""The flags that several commands take.

A command takes groups of them with `@flags.add`, and receives their values as `**given`. The
function that is named like a group picks its values from those, and checks them.
"""

import json
from collections.abc import Callable
from typing import Any

import click
import jax
import numpy as np
from click import Option
from jax.sharding import Mesh

from jaxllm import arguments, devices
from jaxllm.checkpoint import drafter_files
from jaxllm.checkpoint.load import load
from jaxllm.checkpoint.source import open_folder
from jaxllm.engine.engine import Engine
from jaxllm.engine.options import EngineOptions
from jaxllm.entrypoints.cli import policies
from jaxllm.models.params import Params
from jaxllm.parallel.tensor_parallel import MODEL
from jaxllm.quant import rounding
from jaxllm.sampling import options
from jaxllm.sampling.options import Sampling
from jaxllm.speculative.draft_model import DraftModel
from jaxllm.speculative.drafter import NGram

type Values = dict[str, Any]


def _flag(name: str, option: options.Option) -> Option:
    flag = name.replace("_", "-")
    if option.kind is bool:
        return Option([f"--{flag}/--no-{flag}"], default=None, help=option.help)
    help_ = option.help + " May be repeated." * option.repeated
    return Option([f"--{flag}"], type=option.kind, multiple=option.repeated, help=help_)


MODEL_HELP = "MODEL is a Hub id, a Hugging Face folder or a converted folder."
POSITIVE = click.IntRange(min=1)
QUIET = Option(["--quiet", "-q"], is_flag=True, help="Show no progress.")
ENCODING = Option(["--encoding"], help="Of the input file, if it is not UTF-8 or UTF-16.")
LOADING = [
    Option(["--dtype"], help="bfloat16, float16 or float32."),
    Option(["--quantize"], help="fp8, w8a8 (fp8 weights and activations) or int4."),
    Option(["--revision"], help="A branch, tag or commit on the Hub."),
    Option(["--subfolder"], help="The checkpoint's folder inside the repository or folder."),
    Option(["--adapter"], help="A LoRA adapter to apply: a PEFT folder or Hub id."),
    Option(["--tensor-parallel-size"], type=int, help="Split the model over this many devices."),
]
SAMPLING = [_flag(name, own) for name, own in options.OPTIONS.items() if own.kind and own.flag]
ENGINE = [
    Option(["--max-batch-size"], type=int, help="The most sequences at a time."),
    Option(["--max-seq-len"], type=int, help="The most tokens in a sequence, its output included."),
    Option(["--max-num-tokens"], type=int, help="The most tokens in a step."),
    Option(
        ["--steps-per-launch"],
        type=int,
        help="Decode steps that run without the host. Chosen by default.",
    ),
    Option(["--page-size"], type=int, help="Slots in a page."),
    Option(["--num-pages"], type=int, help="Pages in the pool."),
    Option(
        ["--kv-cache-fraction"],
        type=float,
        help="The pool's fraction of the memory that the weights leave.",
    ),
    Option(["--kv-cache-dtype"], help="fp8, or a float type."),
    Option(
        ["--kv-scales"],
        help="Of an fp8 cache: KEY,VALUE, or a JSON list with a pair for each layer.",
    ),
    Option(["--cache-layout"], help="paged or contiguous."),
    Option(
        ["--prefix-cache/--no-prefix-cache"],
        default=None,
        help="Reuse the pages of shared prefixes.",
    ),
    Option(["--sparse"], help=policies.HELP),
    Option(["--draft"], help="ngram, a learned drafter, or a smaller model to draft with."),
    Option(
        ["--num-drafts"], type=int, help="The most drafts in a step: 4, or a learned drafter's own."
    ),
    Option(
        ["--batch-invariant"],
        is_flag=True,
        default=None,
        help="Give a request the same bits whatever runs beside it.",
    ),
    Option(["--backend"], help="auto, mosaic, triton, xla or interpret."),
]


def add(*groups: list[Option]) -> Callable[[click.Command], click.Command]:
    """Gives a command these flags and `--quiet`, after its own."""

    def decorate(command: click.Command) -> click.Command:
        command.params += [QUIET, *(option for group in groups for option in group)]
        return command

    return decorate


def without(group: list[Option], *names: str) -> list[Option]:
    return [option for option in group if option.name not in names]


def loading(given: Values) -> Values:
    """The options of `jaxllm.load`."""
    values = _values(LOADING, given)
    rounding.checked(values.get("quantize"))
    if (size := values.pop("tensor_parallel_size", None)) is not None:
        values["mesh"] = _mesh(size)
    return values


def sampling(given: Values) -> Values:
    """The fields of `Sampling`."""
    values = _values(SAMPLING, given)
    Sampling(**values)
    return values


def engine(given: Values, quiet: bool) -> Values:
    """The options of an `Engine`. This loads a draft model, so call it after the other two."""
    values = _values(ENGINE, given)
    if "sparse" in values:
        values["sparse"] = policies.parse_policy(values["sparse"])
    if "kv_scales" in values:
        values["kv_scales"] = _kv_scales(values["kv_scales"])
    draft, count = values.pop("draft", None), values.pop("num_drafts", None)
    if draft is None:
        if count is not None:
            raise ValueError("--num-drafts needs --draft")
        EngineOptions(**values)
        return values
    ngram = NGram() if count is None else NGram(count)
    EngineOptions(**values, draft=ngram)  # it stands for a draft model too, before that is loaded
    if draft.lower() == "ngram":
        return values | {"draft": ngram}
    if drafter_files.holds_a_drafter(folder := open_folder(draft, None, None, not quiet)):
        learned = drafter_files.read(folder, given["dtype"])
        return values | {"draft": learned.replace(num_drafts=count or learned.num_drafts)}
    params = load(draft, dtype=given["dtype"], progress=not quiet)
    return values | {"draft": DraftModel(params, ngram.num_drafts)}


def load_for_engine(
    model: str, loading: Values, options: Values, quiet: bool, first_step: tuple[int, int]
) -> Params:
    """Loads the weights, while an `Engine` with these options compiles."""

    def precompile(shapes: Params) -> None:
        Engine(shapes, **options).precompile(first_step)

    return load(model, **loading, progress=not quiet, meanwhile=precompile)


def _values(group: list[Option], given: Values) -> Values:
    """Those of the group's flags that the user gave."""
    found = {option.name: given.get(option.name) for option in group if option.name}
    return {name: value for name, value in found.items() if value not in (None, ())}


def _kv_scales(text: str) -> list[Any]:
    try:
        numbers = json.loads(text) if "[" in text else text.split(",")
        return np.asarray(numbers, float).tolist()
    except (TypeError, ValueError):
        raise ValueError(
            f"--kv-scales must be like 0.5,0.25 or [[0.5,0.25],[1,1]], not {arguments.brief(text)}"
        ) from None


def _mesh(size: int) -> Mesh | None:
    found = jax.local_devices()
    if arguments.integer("--tensor-parallel-size", size) > len(found):
        hint = f"; JAX_NUM_CPU_DEVICES={size} makes more of a CPU" if devices.on_cpu() else ""
        raise ValueError(f"--tensor-parallel-size is {size}, but JAX sees {len(found)}{hint}")
    return jax.make_mesh((size,), (MODEL,), devices=found[:size]) if size > 1 else None
