"""From a checkpoint to `Params`."""

import warnings

import jax
from jax.typing import DTypeLike

from jaxllm import devices
from jaxllm import progress as bars
from jaxllm.checkpoint import formats
from jaxllm.checkpoint.folder import Source, open_folder
from jaxllm.model.params import Params, count_weights, nest


def load(
    source: Source,
    *,
    dtype: DTypeLike | None = None,
    revision: str | None = None,
    progress: bool | None = None,
) -> Params:
    """Loads a model onto the device, a tensor at a time.

    Args:
        source: A Hub id, a Hugging Face folder or a converted folder.
        dtype: By default float32 on the CPU, and the checkpoint's 16-bit type on a GPU.
        revision: A branch, tag or commit on the Hub.
        progress: Whether to show progress; by default, if standard error is a terminal.
    """
    sized_as = devices.weight_type(dtype)
    checkpoint = formats.read(
        open_folder(source, revision, progress),
        check=lambda config: devices.check_weights_fit(count_weights(config), sized_as),
    )
    checkpoint = checkpoint.astype(devices.weight_type(dtype, checkpoint.dtype))
    tokenizer = checkpoint.tokenizer()
    if names := checkpoint.generation_config.not_applied():
        warnings.warn(
            f"The generation config of {source} sets {', '.join(names)}, which jaxllm does not "
            "apply, so its output can differ from that of transformers.",
            stacklevel=2,
        )
    weights = {}
    with bars.task("Loading the weights", checkpoint.nbytes, progress) as advance:
        for name, weight in checkpoint.weights.items():
            # Waiting keeps host copies from piling up behind a slow transfer.
            weights[name] = jax.device_put(weight.read()).block_until_ready()
            advance(weight.nbytes)
    return Params(nest(weights), checkpoint.config, tokenizer, checkpoint.generation_config)
