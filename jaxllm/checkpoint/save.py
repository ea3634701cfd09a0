"""From `Params`, or from another checkpoint, to a folder."""

import functools
from typing import Literal

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxllm import arguments, devices, dtypes
from jaxllm import progress as bars
from jaxllm.checkpoint import atomic, formats, tensor_files
from jaxllm.checkpoint.formats import Checkpoint
from jaxllm.checkpoint.source import Source, open_folder
from jaxllm.models.params import Params, check_params
from jaxllm.models.sharding import tensor_parallel
from jaxllm.models.weight_layout import flatten
from jaxllm.quant import rounding
from jaxllm.quant.rounding import Quantize
from jaxllm.quant.slicing import without_repeats

Format = Literal["jaxllm", "hf"]
FORMATS = ("jaxllm", "hf")


def save(
    params: Params,
    folder: Source,
    *,
    format: Format = "jaxllm",
    overwrite: bool = False,
    progress: bool | None = None,
) -> None:
    """Writes a folder that `load` opens; with `format="hf"`, transformers does too.

    Quantised weights then have the compressed-tensors format. The folder appears whole or not at
    all. `overwrite` allows replacing a checkpoint.
    """
    check_params(params)
    arguments.choice("format", format, FORMATS)
    if params.hooks or params.score_mod or params.has_adapter:
        raise ValueError(
            "a checkpoint holds no score_mod, no hooks and no adapter; save "
            "params.with_score_mod(None).with_hooks({}), and use jaxllm.lora.merge or "
            "jaxllm.lora.save for an adapter"
        )
    if not all(map(devices.readable, flatten(params.weights).values())):
        raise ValueError(
            "some weights lie with other processes; call multihost_utils.process_allgather("
            "params, tiled=True) in every process, and save its result in one"
        )
    num_shards = tensor_parallel(params).num_shards
    weights = {
        name: tensor_files.Tensor(x.shape, x.dtype, functools.partial(_to_host, x))
        for name, x in without_repeats(flatten(params.weights), num_shards).items()
    }
    formats.check_weights(weights, params.config, "params")
    files = params.tokenizer.files if params.tokenizer else {}
    checkpoint = Checkpoint(
        params.config,
        weights,
        params.round_activations,
        params.kv_scales,
        params.generation_config,
        params.tokenizer,
        files,
    )
    _write(checkpoint, folder, format, overwrite, progress)


def convert(
    source: Source,
    folder: Source,
    *,
    format: Format = "jaxllm",
    dtype: DTypeLike | None = None,
    quantize: Quantize | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
) -> None:
    """Like `save(load(source))`, but the weights keep their types and never all sit in memory."""
    arguments.choice("format", format, FORMATS)
    cast = None if dtype is None else dtypes.float_type(dtype)
    rounding.checked(quantize)
    atomic.check_target(folder, overwrite)
    checkpoint = formats.read(open_folder(source, revision, subfolder, progress))
    checkpoint = checkpoint.quantized(quantize)
    _write(
        checkpoint if cast is None else checkpoint.astype(cast), folder, format, overwrite, progress
    )


def _write(
    checkpoint: Checkpoint, folder: Source, format: str, overwrite: bool, progress: bool | None
) -> None:
    with (
        atomic.staged(folder, overwrite, checkpoint.nbytes) as staging,
        bars.task("Writing the weights", checkpoint.nbytes, progress) as advance,
    ):
        formats.write(checkpoint, staging, format, advance)


def _to_host(weight: Array | np.ndarray) -> np.ndarray:
    """Through a copy, because a device array would keep its host copy for as long as it lives."""
    return np.asarray(weight.copy())
