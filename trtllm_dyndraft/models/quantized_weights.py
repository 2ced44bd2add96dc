"""Decodes the tensors of a checkpoint's quantised layers, and validates them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from trtllm_dyndraft.ops.reference.quantization import FP8_DTYPE, Fp8Tensor

if TYPE_CHECKING:
    from trtllm_dyndraft.models.weights import CheckpointWeights

_VALUES_PER_WORD = 8
_AWQ_NIBBLE_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's columns
_PACKED_NAMES = {
    "awq": "qweight",
    "gptq": "qweight",
    "gptq_v2": "qweight",
    "pack-quantized": "weight_packed",
}
_KV_SCALE_NAMES = (  # compressed-tensors, ModelOpt and AutoFP8
    ("k_scale", "v_scale"),
    ("k_proj.k_scale", "v_proj.v_scale"),
    ("kv_scale", "kv_scale"),
)
# Some tools store these even where they have no effect.
_OPTIONAL_ZERO_NAMES = ("weight_zero_point", "input_zero_point")


class QuantizedWeightReader:
    """A `layer` is a checkpoint name without its suffix. N and K are its output and input sizes."""

    def __init__(self, weights: CheckpointWeights) -> None:
        self._weights, self._scheme = weights, weights.scheme
        self._checkpoint_name = weights.checkpoint.name

    def is_fp8(self, layer: str) -> bool:
        read_weight = self._weights.stored_tensors.get(f"{layer}.weight")
        return self._scheme.weight_format == "fp8" and bool(
            read_weight and read_weight().dtype == FP8_DTYPE
        )

    def is_int4(self, layer: str) -> bool:
        suffix = _PACKED_NAMES.get(str(self._scheme.weight_format))
        return suffix is not None and f"{layer}.{suffix}" in self._weights.stored_tensors

    def read_fp8(self, layer: str, N: int, K: int) -> Fp8Tensor:
        values = self._weights.read_tensor(f"{layer}.weight", N, K).to(self._weights.device)
        if self._scheme.activations == "static":  # A dynamic scale per token replaces it.
            self._read_scales(f"{layer}.input_scale", 1, 1)
        self._discard_zeros(layer, *_OPTIONAL_ZERO_NAMES)
        scales, group_size = self._read_weight_scales(layer, N, K)
        # Groups of equal size, even if the last stored block is partial.
        groups = torch.arange(0, K, math.gcd(K, group_size)) // group_size
        return Fp8Tensor(values, scales.T[groups], self._weights.dtype)

    def dequantize_int4(self, layer: str, N: int, K: int) -> Tensor:
        """Return the [N, K] weight in float32."""
        scheme, read_packed, index_name = self._scheme, self._read_packed, f"{layer}.g_idx"
        scales, group_size = self._read_weight_scales(layer, N, K)
        num_groups, num_words = scales.shape[1], -(-N // _VALUES_PER_WORD)
        if scheme.weight_format == "pack-quantized":
            index_name = f"{layer}.weight_g_idx"
            self._weights.read_tensor(f"{layer}.weight_shape", 2)
            values = _unpack(read_packed(f"{layer}.weight_packed", N, -(-K // _VALUES_PER_WORD)))
            if scheme.is_symmetric:
                self._discard_zeros(layer, *_OPTIONAL_ZERO_NAMES)
                zeros = torch.full_like(scales, 8)
            else:
                words = read_packed(f"{layer}.weight_zero_point", num_words, num_groups)
                zeros = _unpack(words.T).T[:N]
        elif scheme.weight_format == "awq":
            values = _unpack(read_packed(f"{layer}.qweight", K, num_words), _AWQ_NIBBLE_ORDER).T
            words = read_packed(f"{layer}.qzeros", num_groups, num_words)
            zeros = _unpack(words, _AWQ_NIBBLE_ORDER).T
        else:
            values = _unpack(read_packed(f"{layer}.qweight", K // _VALUES_PER_WORD, N).T)
            words = read_packed(f"{layer}.qzeros", num_groups, num_words)
            # Version 1 stores each zero point minus 1, and AutoGPTQ adds a bias to every layer.
            zeros = _unpack(words + 0x11111111 if scheme.weight_format == "gptq" else words).T
            self._discard_zeros(layer, "bias")

        groups = torch.arange(K) // group_size
        if scheme.has_activation_order or index_name in self._weights.stored_tensors:
            groups = self._weights.read_tensor(index_name, K).long()
            if groups.min() < 0 or groups.max() >= num_groups:
                raise ValueError(
                    f"{self._checkpoint_name}: {index_name} must be from 0 to {num_groups - 1}"
                )
        return values[:N, :K].float().sub_(zeros[:N, groups]).mul_(scales[:, groups])

    def read_kv_scales(self, attention: str) -> tuple[float, float]:
        """Return the scales of the keys and the values of the module `attention`, or ones."""
        candidates = [[f"{attention}.{name}" for name in names] for names in _KV_SCALE_NAMES]
        stored = [names for names in candidates if self._weights.stored_tensors.keys() & names]
        if not stored and (self._weights.dummy or not self._scheme.requires_kv_scales):
            return 1.0, 1.0
        self._discard_zeros(attention, "k_zero_point", "v_zero_point")
        k_scale, v_scale = (self._read_scales(n, 1, 1).item() for n in (stored or candidates)[0])
        if not k_scale or not v_scale:
            raise ValueError(f"{self._checkpoint_name}: k_scale or v_scale of {attention} is 0")
        return k_scale, v_scale

    def _read_weight_scales(self, layer: str, N: int, K: int) -> tuple[Tensor, int]:
        """Return [N, groups] scales, and the number of columns in a group."""
        (block_rows, block_columns), name = self._scheme.block_shape, self._scheme.scale_name
        block_rows, group_size = block_rows or N, block_columns or K
        shape = -(-N // block_rows), -(-K // group_size)
        if self._scheme.weight_format in ("fp8", "pack-quantized"):
            scales = self._read_scales(f"{layer}.{name}", *shape)
        else:
            scales = self._read_scales(f"{layer}.{name}", *shape[::-1]).T
        return scales[torch.arange(N) // block_rows], group_size

    def _read_scales(self, name: str, *shape: int) -> Tensor:
        """Return `shape` in float32. The stored tensor may omit trailing dimensions of size 1."""
        read_stored, stored_shape = self._weights.stored_tensors.get(name), list(shape)
        while read_stored and stored_shape[-1:] == [1] and read_stored().ndim < len(stored_shape):
            stored_shape.pop()
        stored = self._weights.read_tensor(name, *stored_shape)
        scales = stored.to(self._weights.device).float().view(shape)
        if not stored.is_floating_point() or not scales.isfinite().all():
            raise ValueError(
                f"{self._checkpoint_name}: {name} must hold finite floating-point scales"
            )
        return scales

    def _read_packed(self, name: str, *shape: int) -> Tensor:
        words = self._weights.read_tensor(name, *shape)
        if words.dtype != torch.int32:
            raise ValueError(f"{self._checkpoint_name} stores {name} as {words.dtype}, not int32")
        return words.to(self._weights.device)

    def _discard_zeros(self, layer: str, *suffixes: str) -> None:
        """Mark the tensors that are all zero as read, so that `reject_unused` accepts them."""
        for name in self._weights.stored_tensors.keys() & {
            f"{layer}.{suffix}" for suffix in suffixes
        }:
            if not (tensor := self._weights.stored_tensors[name]()).float().any():
                self._weights.read_tensor(name, *tensor.shape)


def _unpack(words: Tensor, nibble_order: list[int] | None = None) -> Tensor:
    """Expand [rows, words] to [rows, 8 * words] values from 0 to 15, lowest nibble first."""
    shifts = 4 * words.new_tensor(nibble_order or range(_VALUES_PER_WORD))
    return (words[..., None] >> shifts).bitwise_and_(15).flatten(1)
