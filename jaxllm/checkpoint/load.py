"""From a checkpoint to `Params`."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from jaxllm import devices, dtypes
from jaxllm import progress as bars
from jaxllm.checkpoint import formats, peft
from jaxllm.checkpoint.source import Source, open_folder
from jaxllm.checkpoint.tensor_files import AT_ONCE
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
    meanwhile: Callable[[Params], object] | None = None,
) -> Params:
    """Loads a model onto the device, a few tensors at a time.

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
        meanwhile: Is called while the weights load, with the model as it will be, but with a
            `jax.ShapeDtypeStruct` for each weight. It is not called for a mesh.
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

    def with_weights(weights: dict[str, Any]) -> Params:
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

    with (
        bars.task("Loading the weights", checkpoint.nbytes, progress) as advance,
        _uploading(checkpoint, TensorParallel.checked(config, mesh), advance) as uploaded,
    ):
        devices.import_kernels()
        if meanwhile and mesh is None:
            stored = checkpoint.weights.items()
            meanwhile(with_weights({n: jax.ShapeDtypeStruct(x.shape, x.dtype) for n, x in stored}))
        return with_weights(dict(uploaded))


def check_that_it_fits(
    dtype: DTypeLike | None, mesh: Mesh | None, quantize: Quantize | None
) -> formats.Check:
    """The `check` for `formats.read`, which refuses a model that is too large for the devices."""
    sized_as, quantize = dtypes.weight_type(dtype), rounding.checked(quantize)
    return lambda config, stored: checked_parallel(config, sized_as, mesh, stored or quantize)


@contextlib.contextmanager
def _uploading(
    checkpoint: formats.Checkpoint, parallel: TensorParallel, advance: Callable[[float], None]
) -> Iterator[Iterator[tuple[str, jax.Array]]]:
    """Each of a few threads reads a matrix and copies it to the device, and then takes the next."""
    device = jax.config.jax_default_device

    def upload(name: str) -> tuple[str, jax.Array]:
        weight = checkpoint.weights[name]
        with jax.default_device(device):
            leaf, spec = shardable(checkpoint.config, parallel, name, weight.read())
            placed = _put(leaf, parallel.sharding(spec)).block_until_ready()
        advance(weight.nbytes)
        return name, placed

    threads = ThreadPoolExecutor(AT_ONCE)
    matrices = [list(own) for _, own in itertools.groupby(checkpoint.weights, leaves.matrix_of)]
    try:
        yield itertools.chain.from_iterable(threads.map(lambda own: [*map(upload, own)], matrices))
    finally:
        threads.shutdown(cancel_futures=True)


def _put(weight: np.ndarray, sharding: NamedSharding | None) -> jax.Array:
    """Each process fills its own devices, without hearing from the others."""
    if sharding is None:
        return jax.device_put(weight)
    return jax.make_array_from_callback(weight.shape, sharding, weight.__getitem__)
