"""The gated delta rule for Hopper GPUs, in Pallas Mosaic GPU."""

from pallas_kernels.recurrent.mosaic.chunks import gated_delta_rule
from pallas_kernels.recurrent.mosaic.decode import gated_delta_decode

__all__ = ["gated_delta_decode", "gated_delta_rule"]
