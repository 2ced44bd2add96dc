"""The embedding lookup, RMSNorm and gated activation of a decoder layer."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional


def gather_rows(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices)


def rms_norm(x: Tensor, weight: Tensor, eps: float, out: Tensor | None = None) -> Tensor:
    """Normalise [tokens, hidden_size]. `out` may be a column slice of a wider tensor."""
    x_fp32 = x.float()
    rstd = (x_fp32 * x_fp32).mean(-1, keepdim=True).add_(eps).rsqrt_()
    return torch.mul((x_fp32 * rstd).to(x.dtype), weight, out=out)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, residual_out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return `rms_norm(x + residual)` and `x + residual`, the latter in `residual_out` if given.

    `x` may also be the [split_k, tokens, hidden_size] partial sums of `Linear.forward_split_k`.
    """
    x = x.sum(0).to(residual.dtype) if x.ndim == 3 else x
    residual_out = torch.add(residual, x, out=residual_out)
    return rms_norm(residual_out, weight, eps), residual_out


def silu_and_mul(gate_up: Tensor) -> Tensor:
    """Return silu(gate) * up for [tokens, 2 * intermediate_size], which has the gate first."""
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate).mul_(up)
