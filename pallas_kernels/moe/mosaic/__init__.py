"""The experts on Hopper."""

from pallas_kernels.moe.mosaic.experts import apply_experts

__all__ = ["apply_experts"]
