"""Drafters that read the target's hidden states."""

from jaxllm.speculative.learned.base import LearnedDrafter
from jaxllm.speculative.learned.dflash import DFlash
from jaxllm.speculative.learned.dspark import DSpark
from jaxllm.speculative.learned.eagle3 import Eagle3

KINDS: dict[str, type[LearnedDrafter]] = {kind.KIND: kind for kind in (Eagle3, DFlash, DSpark)}

__all__ = ["KINDS", "DFlash", "DSpark", "Eagle3", "LearnedDrafter"]
