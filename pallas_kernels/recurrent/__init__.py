"""Layers that keep a state for each sequence: the gated delta rule and the short convolution."""

from pallas_kernels.recurrent.convolution import causal_conv
from pallas_kernels.recurrent.delta_net import DeltaNetWeights, delta_net_conv, delta_net_decode
from pallas_kernels.recurrent.operands import CHUNK, most_chunks
from pallas_kernels.recurrent.ops import gated_delta_decode, gated_delta_rule
from pallas_kernels.recurrent.states import StateSlots, read_states, write_states

__all__ = [
    "CHUNK",
    "DeltaNetWeights",
    "StateSlots",
    "causal_conv",
    "delta_net_conv",
    "delta_net_decode",
    "gated_delta_decode",
    "gated_delta_rule",
    "most_chunks",
    "read_states",
    "write_states",
]
