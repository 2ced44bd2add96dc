"""Dynamic FP8 (E4M3) quantisation, with one scale per token or per output channel."""

from __future__ import annotations

import torch
import triton.language as tl
from torch import Tensor

from trtllm_dyndraft.ops.triton.launch import get_pdl_options, jit_kernel, next_power_of_2, pdl_wait

FP8_MAX = tl.constexpr(448.0)


def quantize_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return FP8 `values` [rows, K] and float32 `scales` [rows]: x ~ values * scales[:, None]."""
    (num_rows, K), scales = x.shape, x.new_empty(len(x), dtype=torch.float32)
    values, block_k = x.new_empty(num_rows, K, dtype=torch.float8_e4m3fn), next_power_of_2(K)
    _quantize_fp8_kernel[(num_rows,)](
        x, x.stride(0), values, scales, K, block_k,
        num_warps=min(max(block_k // 512, 1), 16), **get_pdl_options(x.device),
    )  # fmt: skip
    return values, scales


@jit_kernel("x_ptr x_stride out_ptr")
def _quantize_fp8_kernel(
    x_ptr, x_stride, out_ptr, scales_ptr,
    K: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    row, offs_k = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_K)
    pdl_wait(USE_PDL)
    x = tl.load(x_ptr + row * x_stride + offs_k, offs_k < K, other=0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x)), 1e-12) / FP8_MAX
    tl.store(scales_ptr + row, scale)
    tl.store(out_ptr + row * K + offs_k, (x * (1 / scale)).to(tl.float8e4nv), offs_k < K)
