"""From a checkpoint to `Params`."""

import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from jaxllm import dtypes
from jaxllm import progress as bars
from jaxllm.checkpoint import formats, peft
from jaxllm.checkpoint.source import Source, open_folder
from jaxllm.models.params import Params, checked_parallel, shardable
from jaxllm.models.weight_layout import nest
from jaxllm.parallel.tensor_parallel import TensorParallel
from jaxllm.quant import leaves, rounding
from jaxllm.quant.rounding import Quantize


def load(
    source: Source,
    *,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    quantize: Quantize | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    adapter: Source | None = None,
    progress: bool | None = None,
) -> Params:
    """Loads a model onto the device, a tensor at a time.

    Args:
        source: A Hub id, a Hugging Face folder or a converted folder.
        dtype: By default float32 on the CPU, and the checkpoint's 16-bit type on a GPU.
        mesh: Splits the weights over its `"model"` axis. It may have a `"data"` axis too.
        quantize: `"fp8"` holds the matrices in a byte a weight, `"w8a8"` also rounds the
            activations of large steps, and `"int4"` takes half a byte. A quantised checkpoint
            needs none.
        revision: A branch, tag or commit on the Hub.
        subfolder: The checkpoint's folder inside `source`.
        adapter: A PEFT folder or Hub id, whose LoRA adapter is applied unmerged.
        progress: Whether to show progress; by default, if standard error is a terminal.
    """
    check = check_that_it_fits(dtype, mesh, quantize)
    checkpoint = formats.read(open_folder(source, revision, subfolder, progress), check)
    checkpoint = checkpoint.quantized(quantize)
    checkpoint = checkpoint.astype(dtypes.weight_type(dtype, checkpoint.dtype))
    config, generation = checkpoint.config, checkpoint.generation_config
    if names := generation.not_applied(config.context_length):
        warnings.warn(
            f"The generation config of {source} sets {', '.join(names)}, which jaxllm does not "
            "apply, so its output can differ from that of transformers.",
            stacklevel=2,
        )
    if any(n.endswith(leaves.ORDER) and len(x.shape) > 1 for n, x in checkpoint.weights.items()):
        warnings.warn(
            f"In {source}, matrices that share their inputs differ in their activation order. No "
            "kernel serves that, so they are widened at every step, which is slow.",
            stacklevel=2,
        )
    tuning = None if adapter is None else peft.read(config, adapter, None, None)
    with bars.task("Loading the weights", checkpoint.nbytes, progress) as advance:
        weights = _upload(checkpoint, TensorParallel.checked(config, mesh), advance)
    params = Params(
        nest(weights),
        config,
        checkpoint.tokenizer,
        generation,
        mesh,
        round_activations=checkpoint.round_activations,
        kv_scales=checkpoint.kv_scales,
    )
    return params if tuning is None else params.with_adapter(tuning)


def check_that_it_fits(
    dtype: DTypeLike | None, mesh: Mesh | None, quantize: Quantize | None
) -> formats.Check:
    """The `check` for `formats.read`, which refuses a model that is too large for the devices."""
    sized_as, quantize = dtypes.weight_type(dtype), rounding.checked(quantize)
    return lambda config, stored: checked_parallel(config, sized_as, mesh, stored or quantize)


def _upload(
    checkpoint: formats.Checkpoint, parallel: TensorParallel, advance: Callable[[float], None]
) -> dict[str, jax.Array]:
    """Reads a tensor while the one before is copied to the device, so the host holds just two."""
    uploads, device = dict[str, Future[jax.Array]](), jax.config.jax_default_device
    with ThreadPoolExecutor(1) as thread:
        for name, weight in checkpoint.weights.items():
            leaf, spec = shardable(checkpoint.config, parallel, name, weight.read())
            if uploads:
                next(reversed(uploads.values())).result()
            uploads[name] = thread.submit(_put, leaf, parallel.sharding(spec), device)
            advance(weight.nbytes)
    return {name: upload.result() for name, upload in uploads.items()}


def _put(
    weight: np.ndarray, sharding: NamedSharding | None, device: jax.Device | None
) -> jax.Array:
    """Each process fills its own devices, without hearing from the others."""
    if sharding is None:
        with jax.default_device(device):
            return jax.device_put(weight).block_until_ready()
    placed = jax.make_array_from_callback(weight.shape, sharding, weight.__getitem__)
    return placed.block_until_ready()
