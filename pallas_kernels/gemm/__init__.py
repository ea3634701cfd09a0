"""A model's matmuls, with plain or quantised weights, and with the steps around them fused in."""

from pallas_kernels.gemm.checks import check_quantized
from pallas_kernels.gemm.fused import Activation, Fused, Norm, apply_gate
from pallas_kernels.gemm.ops import (
    adapted_matmul,
    add_normed,
    last_outputs,
    matmul,
    matmul_logsumexp,
)
from pallas_kernels.gemm.support import fuses_adapter, logsumexp_unsupported
from pallas_kernels.gemm.weight import (
    CODES_PER_WORD,
    FP8,
    PACKED,
    QuantizedWeight,
    Weight,
    pack_int4,
    unpack_int4,
)

__all__ = [
    "CODES_PER_WORD",
    "FP8",
    "PACKED",
    "Activation",
    "Fused",
    "Norm",
    "QuantizedWeight",
    "Weight",
    "adapted_matmul",
    "add_normed",
    "apply_gate",
    "check_quantized",
    "fuses_adapter",
    "last_outputs",
    "logsumexp_unsupported",
    "matmul",
    "matmul_logsumexp",
    "pack_int4",
    "unpack_int4",
]
