"""Engines with the sizes that `generate` would choose, so that both share their compilations."""

from typing import Any

from jaxllm.engine.limits import Limits
from jaxllm.engine.options import EngineOptions


def fixed_sizes(options: EngineOptions, limits: Limits) -> dict[str, Any]:
    """The options that give an `Engine` these limits, as if it knew its work."""
    pool = {} if options.contiguous else {"num_pages": limits.num_pages, "kv_cache_fraction": None}
    return {"max_batch_size": limits.max_batch_size, "max_seq_len": limits.max_seq_len, **pool}
