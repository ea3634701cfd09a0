"""Runs the Triton backend on the CPU, in Triton's own interpreter, as if JAX had found an A100."""

import contextlib
import os
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import backends

SMALL_A100 = types.SimpleNamespace(
    platform="gpu", compute_capability="8.0", device_kind="an A100", core_count=2
)
TYPES = {"float32": "fp32", "float16": "fp16", "int32": "i32", "uint8": "u8"}


@contextlib.contextmanager
def interpreted():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported
    with (
        mock.patch("jax_triton.triton_call", triton_call),
        mock.patch.object(backends, "default_device", lambda: SMALL_A100),
    ):
        yield


def triton_call(*args, kernel, out_type, grid, name, backend_options, **constants):
    """The interpreter cannot multiply bfloat16, so float32 stands in for it."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    def wide(dtype):
        return np.float32 if dtype == jnp.bfloat16 else dtype

    def pointer(array):
        kind = tl.str_to_ty("*" + TYPES[array.dtype.name], None)
        return tl.tensor(TensorHandle(np.array([array.ctypes.data], np.uint64), kind), kind)

    def run(*args):
        inputs = [np.array(x, wide(x.dtype), order="C") for x in args]
        outputs = [np.full(x.shape, np.nan, wide(x.dtype)) for x in out_type]
        with np.errstate(all="ignore"):
            kernel[grid](*(pointer(x) if x.ndim else int(x) for x in inputs + outputs), **constants)
            return [x.astype(wanted.dtype) for x, wanted in zip(outputs, out_type, strict=True)]

    return jax.pure_callback(run, out_type, *args)
