"""A GEMM for small M, where loading the weight dominates: [M, K] @ [N, K].T for M tokens.

The weight is the left operand of `tl.dot` (swap-AB), so that it fills a tensor core's 64 rows at
any batch size.
"""

from __future__ import annotations

import functools
import math
from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from trtllm_dyndraft.ops.triton.elementwise import MAX_SPLIT_K
from trtllm_dyndraft.ops.triton.launch import (
    cdiv,
    get_num_sms,
    get_pdl_options,
    jit_kernel,
    next_power_of_2,
    pdl_launch_dependents,
    pdl_wait,
)
from trtllm_dyndraft.ops.triton.quantization import quantize_fp8

type GemmMode = Literal["plain", "gated", "split_k"]
"""`gated` takes a [2 * N, K] weight, gate then up projection, and fuses `silu_and_mul`.
`split_k` returns float32 partial sums, which `add_rms_norm` reduces."""

PREFETCH_BYTES = {"gated": 512, "plain": 1024, "split_k": 2048}
"""Bytes of each weight row to prefetch into L2 while the preceding kernels still run."""


class GemmConfig(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    split_k: int = 1


def gemm(
    x: Tensor,
    weight: Tensor,
    weight_scales: Tensor | None,
    bias: Tensor | None,
    mode: GemmMode,
    out: Tensor | None = None,
) -> Tensor | None:
    """Return the [split_k, M, N] result of `launch_gemm`, or None if cuBLAS is faster."""
    (M, K), N = x.shape, len(weight) // (2 if mode == "gated" else 1)
    config = select_gemm_config(M, N, K, mode, weight.itemsize, get_num_sms(x.device))
    if config is None:
        return None
    if out is None:
        dtype = torch.float32 if mode == "split_k" else x.dtype
        out = x.new_empty(config.split_k * M, N, dtype=dtype)
    return launch_gemm(x, weight, weight_scales, bias, out.view(-1, M, N), config, mode)


@functools.lru_cache(maxsize=256)
def select_gemm_config(
    M: int, N: int, K: int, mode: GemmMode, itemsize: int, num_sms: int
) -> GemmConfig | None:
    """Return the configuration that measured fastest on an H100. It is never None for FP8."""
    is_gated, is_split = mode == "gated", mode == "split_k"
    if M > 128 and itemsize == 1:
        return GemmConfig(128, 64, 128, 4, 6) if is_split else GemmConfig(128, 128, 128, 8, 4)
    if 192 < M <= 256 and (is_gated or (is_split and K > 2 * N)):
        config = GemmConfig(128, 128, 64, 8, 4) if is_gated else GemmConfig(128, 128, 64, 4, 6, 2)
        num_waves = 2 * cdiv(N, config.block_n) * config.split_k / num_sms
        return config if num_waves > 0.8 * math.ceil(num_waves) else None
    if itemsize > 1 and (64 if mode == "plain" else 128) < M:
        return None
    block_m, num_tiles = max(next_power_of_2(M), 16), cdiv(N, 64)
    split_k = min(max(num_sms // num_tiles, 1), MAX_SPLIT_K) if is_split else 1
    if 1 < num_tiles / num_sms < 1.5 or (is_gated and block_m == 128):
        # Fit two programs on an SM, which avoids a mostly empty second wave.
        block_k_bytes, num_stages = 128, 4 if block_m < 128 else 3
    else:
        block_k_bytes, num_stages = 256, 4 if is_gated or block_m == 128 else 6
    return GemmConfig(block_m, 64, block_k_bytes // itemsize, 4, num_stages, split_k)


def launch_gemm(
    x: Tensor,
    weight: Tensor,
    weight_scales: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
    config: GemmConfig,
    mode: GemmMode,
) -> Tensor:
    """Fill `out` [split_k, M, N] with partial sums of `x @ weight.T + bias`, and return it.

    With `weight_scales`, `weight` is from `quantize_fp8`, and `x` is quantised per token.
    """
    (split_k, M, N), K, (block_m, block_n, block_k) = out.shape, x.shape[1], config[:3]
    x, x_scales = (x, None) if weight_scales is None else quantize_fp8(x)
    _gemm_kernel[cdiv(M, block_m), cdiv(N, block_n), split_k](
        TensorDescriptor.from_tensor(x, [block_m, block_k]), x_scales,
        TensorDescriptor.from_tensor(weight, [block_n, block_k]), weight, weight_scales, bias,
        out, M, N, K, cdiv(K, block_k * split_k) * block_k,
        PREFETCH_BYTES[mode], block_m, block_n, block_k, mode == "gated",
        num_warps=config.num_warps, num_stages=config.num_stages, **get_pdl_options(x.device),
    )  # fmt: skip
    return out


@jit_kernel("out_ptr N")
def _gemm_kernel(
    x_desc, x_scales_ptr, weight_desc, weight_ptr, weight_scales_ptr, bias_ptr, out_ptr,
    M, N, K, k_per_split, prefetch_bytes,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    GATED: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    m_start, n_start = tl.program_id(0) * BLOCK_M, tl.program_id(1) * BLOCK_N
    split = tl.program_id(2)
    k_start, k_end = split * k_per_split, tl.minimum((split + 1) * k_per_split, K)
    if USE_PDL:
        _prefetch_weight(weight_ptr, n_start, N, K, k_start, k_end, prefetch_bytes, BLOCK_N, GATED)
    pdl_wait(USE_PDL, launch_dependents=False)

    acc, acc_up = tl.zeros([BLOCK_N, BLOCK_M], tl.float32), tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for k in range(k_start, k_end, BLOCK_K):
        x = x_desc.load([m_start, k]).T
        acc = tl.dot(weight_desc.load([n_start, k]), x, acc)
        if GATED:
            acc_up = tl.dot(weight_desc.load([n_start + N, k]), x, acc_up)
    # Dependents launched earlier would occupy the SMs that this kernel's later waves need.
    pdl_launch_dependents(USE_PDL)

    offs_m, offs_n = m_start + tl.arange(0, BLOCK_M), n_start + tl.arange(0, BLOCK_N)
    clamped_m, clamped_n = tl.minimum(offs_m, M - 1), tl.minimum(offs_n, N - 1)
    acc = _apply_scales_and_bias(
        acc, x_scales_ptr, clamped_m, weight_scales_ptr, bias_ptr, clamped_n, split
    )
    if GATED:
        acc_up = _apply_scales_and_bias(
            acc_up, x_scales_ptr, clamped_m, weight_scales_ptr, bias_ptr, clamped_n + N, split
        )
        acc *= tl.sigmoid(acc) * acc_up
    out_ptrs = out_ptr + (split * M + offs_m[None, :]).to(tl.int64) * N + offs_n[:, None]
    mask = (offs_n < N)[:, None] & (offs_m < M)[None, :]
    tl.store(out_ptrs, acc.to(out_ptr.dtype.element_ty), mask)


@triton.jit
def _prefetch_weight(
    weight_ptr, n_start, N, K, k_start, k_end, max_bytes, BLOCK_N: tl.constexpr, GATED: tl.constexpr
):
    """Prefetch the first `max_bytes` of this program's weight rows into L2, a row per thread."""
    index = tl.arange(0, 2 * BLOCK_N)
    offs_n, is_up = n_start + index % BLOCK_N, index // BLOCK_N
    mask = (offs_n < N) & (is_up <= GATED) & (tl.program_id(0) == 0)
    itemsize: tl.constexpr = weight_ptr.dtype.element_ty.primitive_bitwidth // 8
    num_bytes = tl.minimum(max_bytes, (k_end - k_start) * itemsize)
    row_ptrs = weight_ptr + (offs_n + is_up * N).to(tl.int64) * K + k_start
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=r,l,r",
        [row_ptrs, tl.where(mask, num_bytes, 0)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def _apply_scales_and_bias(acc, x_scales_ptr, offs_m, weight_scales_ptr, bias_ptr, offs_n, split):
    if weight_scales_ptr is not None:
        weight_scales = tl.load(weight_scales_ptr + offs_n)[:, None]
        acc *= weight_scales * tl.load(x_scales_ptr + offs_m)[None, :]
    if bias_ptr is not None:
        acc += tl.where(split == 0, tl.load(bias_ptr + offs_n).to(tl.float32), 0)[:, None]
    return acc
