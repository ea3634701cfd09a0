"""How a model runs, as opposed to what it computes."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jaxllm.parallel.tensor_parallel import ONE_DEVICE, TensorParallel
from pallas_kernels.backends import Backend


class CacheGroup(NamedTuple):
    """Layers that hold equally many tokens, and so share a page table."""

    layers: tuple[int, ...]
    budget: int | None = None  # the tokens that survive an eviction
    windowed: bool = False  # no sparse policy acts on such layers


def cache_groups(
    num_layers: int, budgets: Sequence[int] = (), windowed: Sequence[int] = ()
) -> tuple[CacheGroup, ...]:
    """A group for each distinct budget of the full layers, the largest first, and then the
    windowed layers."""
    full = [layer for layer in range(num_layers) if layer not in windowed]
    groups = [
        CacheGroup(tuple(n for n, own in zip(full, budgets, strict=True) if own == budget), budget)
        for budget in sorted(set(budgets), reverse=True)
    ] or [CacheGroup(tuple(full))]
    return tuple(g for g in (*groups, CacheGroup(tuple(windowed), windowed=True)) if g.layers)


@dataclasses.dataclass(frozen=True)
class ExecutionConfig:
    """A static value that goes with a model through its layers and its cache.

    Attributes:
        backend: Serves attention, and the matmuls where that is faster. It is never `"auto"`.
            Only XLA has gradients.
        parallel: How the weights and the pools are sharded.
        remat: The backward pass runs each layer again, instead of keeping what it computed.
        cache_groups: Those of the paged cache, if the model runs on one.
        only_logits: The caller promises not to read the last layer's hidden states. That layer's
            MLP then leaves out the tokens whose logits are not wanted.
    """

    backend: Backend = "xla"
    parallel: TensorParallel = ONE_DEVICE
    remat: bool = False
    cache_groups: tuple[CacheGroup, ...] = ()
    only_logits: bool = False
