"""Conversion to FP8 (E4M3)."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

FP8_DTYPE = torch.float8_e4m3fn
FP8_MAX = 448.0
MIN_ABS_MAX = 1e-12  # keeps the scale of an all-zero row positive


class Fp8Tensor(NamedTuple):
    """A matrix in `dtype`, stored as `values` times a scale per row and group of columns."""

    values: Tensor  # [rows, columns]
    scales: Tensor  # [groups, rows] in float32
    dtype: torch.dtype

    def dequantize(self) -> Tensor:
        groups = self.values.float().unflatten(1, (len(self.scales), -1))
        return groups.mul_(self.scales.T[..., None]).flatten(1).to(self.dtype)


def convert_to_fp8(x: Tensor, scales: Tensor) -> Tensor:
    """Return `x / scales`, saturated to the range of FP8. A NaN stays a NaN."""
    return (x / scales).clamp_(-FP8_MAX, FP8_MAX).to(FP8_DTYPE)


def quantize_fp8(x: Tensor) -> Fp8Tensor:
    """Quantise [rows, columns] with one scale per row: per token, or per output channel."""
    scales = x.abs().amax(1, keepdim=True).float().clamp_(min=MIN_ABS_MAX) / FP8_MAX
    return Fp8Tensor(convert_to_fp8(x, scales), scales.view(1, -1), x.dtype)
