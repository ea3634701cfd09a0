"""The gated delta rule for Hopper GPUs, in Pallas Mosaic GPU."""

from pallas_kernels.recurrent.mosaic.chunks import gated_delta_rule
from pallas_kernels.recurrent.mosaic.convolution import delta_net_conv
from pallas_kernels.recurrent.mosaic.decode import gated_delta_decode
from pallas_kernels.recurrent.mosaic.net_decode import delta_net_decode

__all__ = ["delta_net_conv", "delta_net_decode", "gated_delta_decode", "gated_delta_rule"]
