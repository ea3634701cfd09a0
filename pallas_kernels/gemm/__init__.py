"""A model's matmuls, with plain or quantised weights, and with the steps around them fused in."""

from pallas_kernels.gemm.checks import check_quantized
from pallas_kernels.gemm.fused import Activation, Norm, apply_gate
from pallas_kernels.gemm.ops import matmul, matmul_logsumexp
from pallas_kernels.gemm.support import logsumexp_unsupported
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
    "Norm",
    "QuantizedWeight",
    "Weight",
    "apply_gate",
    "check_quantized",
    "logsumexp_unsupported",
    "matmul",
    "matmul_logsumexp",
    "pack_int4",
    "unpack_int4",
]
