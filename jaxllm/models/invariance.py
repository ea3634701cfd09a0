"""Which models and backends can keep the promise of `batch_invariant=True`."""

from typing import Any

import numpy as np

from jaxllm.config.model import Config
from jaxllm.models.params import Params, quantization_of
from jaxllm.models.sharding import tensor_parallel
from pallas_kernels.attention import INVARIANT_BLOCK, paged_unsupported
from pallas_kernels.backends import MOSAIC, Backend, default_device, is_hopper


def refuse(found: dict[str, Any]) -> None:
    """Raises for the first of these things that is present."""
    for what, present in found.items():
        if present:
            raise ValueError(f"batch_invariant cannot go with {what}")


def check_invariant_model(params: Params) -> None:
    config = params.config
    blocks = (block for spec in config.layer_specs for block in (spec.attention, spec.mlp) if block)
    own = [block.__name__ for block in blocks if not block.__module__.startswith("jaxllm.")]
    refuse(
        {
            "quantised weights, whose kernels follow the number of rows": quantization_of(params),
            "latent attention, which has one form for prompts and one for decoding": config.latent,
            "recurrent layers, which add up a prompt in chunks": config.recurrent_layers,
            "a mesh that splits the model, whose sums between devices follow the number of rows": (
                tensor_parallel(params).num_shards > 1
            ),
            "hooks, since XLA may round them differently in each program": params.hooks,
            f"a block of your own ({', '.join(dict.fromkeys(own))}), since XLA may round it "
            "differently in each program": own,
        }
    )


def invariant_backend(asked: Any) -> Backend:
    """Raises unless the device can keep the promise on it.

    No op may give way to another backend, so this is never `"auto"`.
    """
    device = default_device()
    on_cpu, hopper = device.platform == "cpu", is_hopper(device)
    if not (on_cpu or hopper):
        raise ValueError(f"batch_invariant needs a Hopper GPU or a CPU, not {device.device_kind}")
    best: Backend = "xla" if on_cpu else "mosaic"
    refuse({f"backend={asked!r} on this device": asked not in ("auto", best, *MOSAIC)})
    return best if asked == "auto" else asked


def check_invariant_kernels(
    config: Config, dtype: np.dtype, page_size: int = INVARIANT_BLOCK
) -> None:
    """For the Mosaic kernels."""
    for head_dim in {config.of_layer(spec).head_dim for spec in config.layer_specs}:
        if reason := paged_unsupported(dtype, head_dim, page_size).mosaic:
            raise ValueError(f"batch_invariant needs the Mosaic kernels on a GPU, and {reason}")
    if config.moe and (config.hidden_size % 64 or config.moe.intermediate_size % 64):
        raise ValueError("batch_invariant on a GPU needs experts whose sizes are multiples of 64")
    if config.windowed_layers and page_size % INVARIANT_BLOCK:  # a block would reach a freed page
        raise ValueError(
            f"batch_invariant with a sliding window needs a page_size that is a multiple of "
            f"{INVARIANT_BLOCK} on a GPU, not {page_size}"
        )
