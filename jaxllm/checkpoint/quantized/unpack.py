"""Other tools' quantised matrices, rearranged as the leaves in `jaxllm.quant.leaves`.

No value is rounded or widened. An int32 of these formats holds eight codes, the first in its
lowest bits, so it is two of our words.
"""

import math
from collections.abc import Collection, Mapping

import numpy as np

from jaxllm import dtypes
from jaxllm.checkpoint.quantized.schemes import REMEDY, Scheme, Schemes
from jaxllm.checkpoint.tensor_files import Tensor, check_tensor
from jaxllm.quant.leaves import ORDER, SCALES, VALUES, ZEROS
from pallas_kernels.gemm import CODES_PER_WORD, FP8, PACKED, pack_int4, unpack_int4

AWQ_POSITIONS = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight columns lies in its int32
# Every token gets a scale of its own, so those that calibration found are not needed.
ACTIVATION_SCALES = ("input_scale", "activation_scale", "output_scale")


def unpacked(
    tensors: Mapping[str, Tensor],
    matrices: Mapping[str, tuple[int, ...]],
    schemes: Schemes,
    label: str,
) -> tuple[dict[str, Tensor], bool]:
    """The tensors with `MODULE.weight` and its leaves in place of each quantised module's own, and
    whether the checkpoint rounds activations. `matrices` has the shape of each linear module."""
    rest, rounds, schemes = dict(tensors), [], schemes.given(tensors)
    for module, shape in matrices.items():
        plain = rest.get(f"{module}.weight")
        stored = any(f"{module}.{key}" in rest for key in ("qweight", "weight_packed"))
        if not stored and (plain is None or plain.dtype.name in dtypes.FLOATS):
            continue
        if module.endswith((".gate", ".router", ".router.layer")):
            raise ValueError(f"{label} has a quantised router, which is not supported. {REMEDY}")
        if (scheme := schemes.of(module)) is None:
            raise ValueError(f"{module} in {label} is quantised, but no config group targets it")
        leaves = _Matrix(rest, module, shape, scheme, label).leaves()
        rest |= {f"{module}.weight{suffix}": leaf for suffix, leaf in leaves.items()}
        if len(leaves[SCALES].shape) == 1 and module != "lm_head":
            rounds.append(scheme.round_activations)
    for name in rest:
        if "embed_tokens." in name and not name.endswith(".weight"):
            raise ValueError(f"{label} has a quantised embedding, which is not supported. {REMEDY}")
    return rest, bool(rounds) and all(rounds)


def without_unused_zeros(tensors: Mapping[str, Tensor], used: Collection[str]) -> dict[str, Tensor]:
    """Some tools write biases and zero points of 0 where the model has none."""
    return {
        name: tensor
        for name, tensor in tensors.items()
        if name in used or not name.endswith((".bias", "_zero_point")) or tensor.read().any()
    }


class _Matrix:
    """Takes one module's tensors out of `tensors`, and checks each as it does."""

    def __init__(
        self,
        tensors: dict[str, Tensor],
        module: str,
        shape: tuple[int, ...],
        scheme: Scheme,
        label: str,
    ) -> None:
        self.tensors, self.module, self.scheme, self.label = tensors, module, scheme, label
        self.outputs, self.inputs = shape
        self.group_size = scheme.block[1] or self.inputs
        self.groups = -(-self.inputs // self.group_size)

    def leaves(self) -> dict[str, Tensor]:
        if self.scheme.layout == "fp8":
            return self._fp8()
        if self.inputs % 8 or self.outputs % 8:
            raise ValueError(f"{self.module} is int4, so its sizes must be multiples of 8")
        if self.scheme.layout == "pack-quantized":
            return self._in_group_order(self._pack_quantized(), "weight_g_idx")
        return self._in_group_order(self._gptq_or_awq(), "g_idx")

    def _fp8(self) -> dict[str, Tensor]:
        values = self._take("weight", (self.outputs, self.inputs), [FP8.name])
        for key in ACTIVATION_SCALES:
            self.tensors.pop(f"{self.module}.{key}", None)
        key = "weight_scale_inv" if self._has("weight_scale_inv") else "weight_scale"
        height = self.scheme.block[0] or self.outputs
        blocks = (-(-self.outputs // height), self.groups)
        stored = self._take(key, blocks, dtypes.FLOATS)

        def by_group(scales: np.ndarray) -> np.ndarray:
            return scales.reshape(blocks).repeat(height, axis=0)[: self.outputs].T

        scales = stored.map(by_group, (self.groups, self.outputs))
        if self.scheme.block[1] is None:
            by_row = scales.map(lambda x: x[0], (self.outputs,))
            return {VALUES: values, SCALES: by_row.astype(np.dtype("float32"), key)}
        return {VALUES: values, SCALES: self._in_equal_groups(scales)}

    def _pack_quantized(self) -> dict[str, Tensor]:
        outputs, inputs, groups = self.outputs, self.inputs, self.groups
        if self._has("weight_shape"):
            self._take("weight_shape", (2,), ["int64", "int32"])
        words = self._take("weight_packed", (outputs, inputs // 8), ["int32"])
        scales = self._take("weight_scale", (outputs, groups), dtypes.FLOATS)
        leaves = {
            VALUES: words.map(_as_words, (outputs, inputs // CODES_PER_WORD), PACKED),
            SCALES: scales.map(lambda x: x.reshape(outputs, groups).T, (groups, outputs)),
        }
        zeros = self.tensors.get(f"{self.module}.weight_zero_point")
        if self.scheme.has_zeros and zeros and zeros.dtype == np.int8:  # older tools pack none
            zeros = self._take("weight_zero_point", (outputs, groups), ["int8"])
            leaves[ZEROS] = zeros.map(
                lambda x: (x.T + 8).view(np.uint8), (groups, outputs), "uint8"
            )
        elif self.scheme.has_zeros:
            zeros = self._take("weight_zero_point", (outputs // 8, groups), ["int32"])
            leaves[ZEROS] = zeros.map(lambda x: _codes(x.T), (groups, outputs), np.uint8)
        return leaves

    def _gptq_or_awq(self) -> dict[str, Tensor]:
        outputs, inputs, groups = self.outputs, self.inputs, self.groups
        shape, layout = (outputs, inputs // CODES_PER_WORD), self.scheme.layout
        if layout == "awq":
            words = self._take("qweight", (inputs, outputs // 8), ["int32"])
            values = words.map(lambda x: pack_int4(_awq_codes(x).T), shape, PACKED)
        else:
            words = self._take("qweight", (inputs // 8, outputs), ["int32"])
            values = words.map(lambda x: _as_words(x.T), shape, PACKED)
        zeros = self._take("qzeros", (groups, outputs // 8), ["int32"])
        if layout == "gptq_old" and (_codes(zeros.read()) == 15).any():
            raise ValueError(
                f"{self.module} in {self.label} has a zero point of 0 (sym=False) in version 1 of "
                "GPTQ's format. Its writers store that in different ways, and some overwrite the "
                "zero points beside it; quantise the model again with GPTQModel 0.9 or later"
            )
        decode = {"awq": _awq_codes, "gptq_v2": _codes}.get(layout, _gptq_v1_zeros)
        return {
            VALUES: values,
            SCALES: self._take("scales", (groups, outputs), dtypes.FLOATS),
            ZEROS: zeros.map(decode, (groups, outputs), np.uint8),
        }

    def _in_group_order(self, leaves: dict[str, Tensor], key: str) -> dict[str, Tensor]:
        """With activation order, `key` gives each column's group, and the columns are sorted."""
        values = leaves[VALUES]
        leaves = {suffix: self._in_equal_groups(leaves[suffix]) for suffix in leaves if suffix}
        if not self._has(key):
            return {VALUES: values, **leaves}
        group_of = self._take(key, (self.inputs,), ["int32", "int64"]).read()
        in_order = np.arange(self.inputs) // self.group_size
        if (group_of == in_order).all() or (group_of == -1).all():  # -1 stands for not set
            return {VALUES: values, **leaves}
        order = np.argsort(group_of, kind="stable").astype(np.int32)
        if (group_of[order] != in_order).any():
            raise ValueError(
                f"{self.module}.{key} in {self.label} must put {self.group_size} columns into "
                "each group; check that the configuration and the weights belong together"
            )
        values = values.map(lambda x: pack_int4(unpack_int4(x)[:, order]), values.shape)
        return {VALUES: values, **leaves, ORDER: Tensor.of(order)}

    def _in_equal_groups(self, by_group: Tensor) -> Tensor:
        """If the last group is a short one, all of them are cut into smaller ones."""
        size = math.gcd(self.inputs, self.group_size)
        stored_group = np.arange(0, self.inputs, size) // self.group_size
        return by_group.map(lambda x: x[stored_group], (len(stored_group), self.outputs))

    def _has(self, key: str) -> bool:
        return f"{self.module}.{key}" in self.tensors

    def _take(self, key: str, shape: tuple[int, ...], types: Collection[str]) -> Tensor:
        name = f"{self.module}.{key}"
        tensor = self.tensors.pop(name, None)
        if tensor is not None and shape == (1, 1) and math.prod(tensor.shape) == 1:
            shape = tensor.shape  # a single scale has no axis, or one, or two
        return check_tensor(name, tensor, shape, types, self.label)


def _as_words(int32s: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(int32s).view(PACKED)


def _codes(int32s: np.ndarray) -> np.ndarray:
    return unpack_int4(_as_words(int32s))


def _awq_codes(int32s: np.ndarray) -> np.ndarray:
    return _codes(int32s).reshape(len(int32s), -1, 8)[..., AWQ_POSITIONS].reshape(len(int32s), -1)


def _gptq_v1_zeros(int32s: np.ndarray) -> np.ndarray:
    """GPTQModel subtracts 1 from all eight at once, so a zero point of 0 borrows from the next."""
    return _codes(int32s.view(np.uint32) + np.uint32(0x11111111))
