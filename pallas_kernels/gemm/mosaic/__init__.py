"""Matmuls for Hopper GPUs, in Pallas Mosaic GPU."""

from pallas_kernels.gemm.mosaic.adapted_matmul import adapted_matmul
from pallas_kernels.gemm.mosaic.add_normed import add_normed
from pallas_kernels.gemm.mosaic.invariant import invariant_matmul
from pallas_kernels.gemm.mosaic.last_outputs import last_outputs
from pallas_kernels.gemm.mosaic.logsumexp import matmul_logsumexp
from pallas_kernels.gemm.mosaic.matmul import matmul
from pallas_kernels.gemm.mosaic.quantized_matmul import quantized_matmul
from pallas_kernels.gemm.mosaic.w8a8 import w8a8_matmul

__all__ = [
    "adapted_matmul",
    "add_normed",
    "invariant_matmul",
    "last_outputs",
    "matmul",
    "matmul_logsumexp",
    "quantized_matmul",
    "w8a8_matmul",
]
