"""The embedding lookup, RMSNorm and gated activation of a decoder layer."""

from __future__ import annotations

import torch
import triton.language as tl
from torch import Tensor

from trtllm_dyndraft.ops.triton.launch import (
    cdiv,
    get_pdl_options,
    jit_kernel,
    next_power_of_2,
    pdl_launch_dependents,
    pdl_wait,
    to_mask,
)

BLOCK_SIZE = 2048
MAX_SPLIT_K = 4  # the number of partial sums that `add_rms_norm` can reduce


def gather_rows(table: Tensor, indices: Tensor) -> Tensor:
    N = table.shape[1]
    out = table.new_empty(len(indices), N)
    _gather_rows_kernel[len(indices), cdiv(N, BLOCK_SIZE)](
        table, table.stride(0), indices, indices.stride(0), out, N, BLOCK_SIZE,
        **get_pdl_options(out.device),
    )  # fmt: skip
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float, out: Tensor | None = None) -> Tensor:
    out = x.new_empty(x.shape) if out is None else out
    _launch_rms_norm(x[None], x, x, weight, eps, out, has_residual=False)
    return out


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, residual_out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    residual_out = residual.new_empty(residual.shape) if residual_out is None else residual_out
    out, x = residual.new_empty(residual.shape), x if x.ndim == 3 else x[None]
    _launch_rms_norm(x, residual, residual_out, weight, eps, out, has_residual=True)
    return out, residual_out


def silu_and_mul(gate_up: Tensor) -> Tensor:
    num_tokens, N = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(num_tokens, N)
    _silu_and_mul_kernel[num_tokens, cdiv(N, BLOCK_SIZE)](
        gate_up, out, N, BLOCK_SIZE, **get_pdl_options(out.device)
    )
    return out


def _launch_rms_norm(
    x: Tensor,  # [split_k, tokens, N]
    residual: Tensor,
    residual_out: Tensor,
    weight: Tensor,
    eps: float,
    out: Tensor,
    has_residual: bool,
) -> None:
    split_k, num_tokens, N = x.shape
    block_n = next_power_of_2(N)
    _rms_norm_kernel[(num_tokens,)](
        x, num_tokens * N, x.stride(1), split_k, residual, residual.stride(0),
        residual_out, residual_out.stride(0), out, out.stride(0), weight, eps, int(has_residual),
        N, block_n, MAX_SPLIT_K if x.dtype == torch.float32 else 1,
        num_warps=min(max(block_n // 256, 1), 16), **get_pdl_options(out.device),
    )  # fmt: skip


@jit_kernel(
    "x_ptr split_stride x_stride residual_ptr residual_stride "
    "residual_out_ptr residual_out_stride out_ptr out_stride weight_ptr"
)
def _rms_norm_kernel(
    x_ptr, split_stride, x_stride, split_k, residual_ptr, residual_stride,
    residual_out_ptr, residual_out_stride, out_ptr, out_stride, weight_ptr, eps, has_residual,
    N: tl.constexpr, BLOCK_N: tl.constexpr, MAX_SPLIT_K: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    token, offs_n = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_N)
    mask = offs_n < N
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    weight = tl.load(weight_ptr + offs_n, mask)
    pdl_wait(USE_PDL)
    residual_mask = mask & to_mask(has_residual != 0)
    residual_ptrs = residual_ptr + token * residual_stride + offs_n
    x = tl.load(residual_ptrs, residual_mask, other=0).to(tl.float32)
    for split in tl.static_range(MAX_SPLIT_K):
        x_ptrs = x_ptr + split * split_stride + token * x_stride + offs_n
        x += tl.load(x_ptrs, mask & to_mask(split < split_k), other=0).to(tl.float32)
    tl.store(residual_out_ptr + token * residual_out_stride + offs_n, x.to(dtype), residual_mask)
    x = x.to(dtype).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x) / N + eps)
    out = x.to(dtype).to(tl.float32) * weight.to(tl.float32)
    tl.store(out_ptr + token * out_stride + offs_n, out.to(dtype), mask)


@jit_kernel("table_ptr table_stride out_ptr")
def _gather_rows_kernel(
    table_ptr, table_stride, indices_ptr, indices_stride, out_ptr,
    N: tl.constexpr, BLOCK_N: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    row, offs_n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    pdl_wait(USE_PDL, launch_dependents=False)  # Dependents read metadata before their own wait.
    pdl_launch_dependents(USE_PDL)
    index = tl.load(indices_ptr + row * indices_stride)
    values = tl.load(table_ptr + index * table_stride + offs_n, offs_n < N)
    tl.store(out_ptr + row * N + offs_n, values, offs_n < N)


@jit_kernel("gate_up_ptr out_ptr")
def _silu_and_mul_kernel(
    gate_up_ptr, out_ptr, N: tl.constexpr, BLOCK_N: tl.constexpr, USE_PDL: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask, gate_ptrs = offs_n < N, gate_up_ptr + token * 2 * N + offs_n
    pdl_wait(USE_PDL)
    gate, up = tl.load(gate_ptrs, mask).to(tl.float32), tl.load(gate_ptrs + N, mask)
    out = gate * tl.sigmoid(gate) * up.to(tl.float32)
    tl.store(out_ptr + token * N + offs_n, out.to(out_ptr.dtype.element_ty), mask)
