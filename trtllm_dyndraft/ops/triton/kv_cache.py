"""RoPE, and writes to the paged KV cache."""

from __future__ import annotations

import triton.language as tl
from torch import Tensor

from trtllm_dyndraft.ops.metadata import AttentionMetadata, QueryGroup
from trtllm_dyndraft.ops.triton.launch import (
    INF,
    cdiv,
    get_pdl_options,
    jit_kernel,
    next_power_of_2,
    pdl_wait,
    to_mask,
)


def rope_and_cache(
    qkv: Tensor,
    cos_sin: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    qk_norm: Tensor | None = None,
    eps: float = 0.0,
) -> Tensor:
    _, page_size, _, num_kv_heads, head_dim = cache.shape
    heads, block_heads = qkv.view(len(qkv), -1, head_dim), 16
    num_heads, page_table = heads.shape[1] - 2 * num_kv_heads, metadata.page_table
    _rope_and_cache_kernel[len(qkv), cdiv(heads.shape[1], block_heads)](
        qkv, cos_sin, cache, qk_norm, eps, page_table, page_table.stride(0),
        metadata.slots, metadata.positions, metadata.cache_index, num_heads,
        num_kv_heads, head_dim, page_size, block_heads, next_power_of_2(head_dim // 2),
        **get_pdl_options(qkv.device),
    )  # fmt: skip
    return heads[:, :num_heads]


def compact_kv(cache: Tensor, page_table: Tensor, group: QueryGroup, paths: Tensor) -> None:
    entry_size = cache[0, 0, 0].numel()
    _compact_kv_kernel[len(paths), len(cache)](
        cache, cache.shape[1], page_table, page_table.stride(0), group.slots, group.num_past,
        paths, paths.stride(0), paths.shape[1],
        cache.shape[2], entry_size, next_power_of_2(entry_size),
    )  # fmt: skip


@jit_kernel("qkv_ptr cos_sin_ptr cache_ptr qk_norm_ptr")
def _rope_and_cache_kernel(
    qkv_ptr, cos_sin_ptr, cache_ptr, qk_norm_ptr, eps, page_table_ptr, page_table_stride,
    slots_ptr, positions_ptr, cache_index_ptr, num_heads,
    NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_D: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Process BLOCK_HEADS of a token's q, k and v heads. `x1` and `x2` are a head's two halves."""
    token = tl.program_id(0).to(tl.int64)
    dtype: tl.constexpr = qkv_ptr.dtype.element_ty
    HALF_DIM: tl.constexpr = HEAD_DIM // 2
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    mask = (head < num_heads + 2 * NUM_KV_HEADS) & (offs_d < HALF_DIM)
    x_ptrs = qkv_ptr + (token * (num_heads + 2 * NUM_KV_HEADS) + head) * HEAD_DIM + offs_d
    cache_index = tl.load(cache_index_ptr + token)
    cos_ptrs = cos_sin_ptr + tl.load(positions_ptr + token) * HEAD_DIM + offs_d
    pages_ptr = page_table_ptr + tl.load(slots_ptr + token) * page_table_stride
    page = tl.load(pages_ptr + tl.maximum(cache_index, 0) // PAGE_SIZE)
    cos, sin = tl.load(cos_ptrs, offs_d < HALF_DIM), tl.load(cos_ptrs + HALF_DIM, offs_d < HALF_DIM)
    pdl_wait(USE_PDL)
    x1 = tl.load(x_ptrs, mask, other=0).to(tl.float32)
    x2 = tl.load(x_ptrs + HALF_DIM, mask, other=0).to(tl.float32)

    # Attention overwrites a masked score, but multiplies a masked value by 0, which keeps a NaN.
    # A non-finite value is therefore cached as 0, and its key as NaN.
    is_value = head >= num_heads + NUM_KV_HEADS
    is_key, v_ptrs = mask & (head >= num_heads) & ~is_value, x_ptrs + NUM_KV_HEADS * HEAD_DIM
    is_finite = tl.abs(tl.load(v_ptrs, is_key, other=0).to(tl.float32)) < INF
    is_finite &= tl.abs(tl.load(v_ptrs + HALF_DIM, is_key, other=0).to(tl.float32)) < INF
    has_finite_value = tl.min(is_finite.to(tl.int32), 1)[:, None] != 0

    qk1, qk2 = x1, x2
    if qk_norm_ptr is not None:
        rstd = tl.rsqrt(tl.sum(qk1 * qk1 + qk2 * qk2, 1)[:, None] / HEAD_DIM + eps)
        weight_ptrs = qk_norm_ptr + tl.where(head < num_heads, 0, HEAD_DIM) + offs_d
        qk1 = (qk1 * rstd).to(dtype).to(tl.float32) * tl.load(weight_ptrs, mask).to(tl.float32)
        qk2 = (qk2 * rstd).to(dtype).to(tl.float32)
        qk2 *= tl.load(weight_ptrs + HALF_DIM, mask).to(tl.float32)
    qk1 = tl.where(has_finite_value, qk1, float("nan"))
    x1 = tl.where(is_value, tl.where(tl.abs(x1) < INF, x1, 0), qk1 * cos - qk2 * sin).to(dtype)
    x2 = tl.where(is_value, tl.where(tl.abs(x2) < INF, x2, 0), qk2 * cos + qk1 * sin).to(dtype)

    tl.store(x_ptrs, x1, mask & (head < num_heads))
    tl.store(x_ptrs + HALF_DIM, x2, mask & (head < num_heads))
    entry = page.to(tl.int64) * PAGE_SIZE + cache_index % PAGE_SIZE
    cache_ptrs = cache_ptr + (entry * 2 * NUM_KV_HEADS + head - num_heads) * HEAD_DIM + offs_d
    cache_mask = mask & (head >= num_heads) & to_mask(cache_index >= 0)
    tl.store(cache_ptrs, x1, cache_mask)
    tl.store(cache_ptrs + HALF_DIM, x2, cache_mask)


@jit_kernel("cache_ptr")
def _compact_kv_kernel(
    cache_ptr, num_pages, page_table_ptr, page_table_stride, slots_ptr, num_past_ptr,
    paths_ptr, paths_stride, path_len,
    PAGE_SIZE: tl.constexpr, ENTRY_SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    """Copy one layer's entries in order of depth. As node >= depth, no source is overwritten."""
    request, offs = tl.program_id(0), tl.arange(0, BLOCK_SIZE)
    kv_ptrs = cache_ptr + tl.program_id(1).to(tl.int64) * num_pages * PAGE_SIZE * ENTRY_SIZE + offs
    pages_ptr = page_table_ptr + tl.load(slots_ptr + request) * page_table_stride
    num_past = tl.load(num_past_ptr + request)
    depth = 1
    node = tl.load(paths_ptr + request * paths_stride + 1, path_len > 1, other=-1)
    while node >= 0:
        if node > depth:
            src, dst = num_past + node, num_past + depth
            src = tl.load(pages_ptr + src // PAGE_SIZE).to(tl.int64) * PAGE_SIZE + src % PAGE_SIZE
            dst = tl.load(pages_ptr + dst // PAGE_SIZE).to(tl.int64) * PAGE_SIZE + dst % PAGE_SIZE
            kv = tl.load(kv_ptrs + src * ENTRY_SIZE, offs < ENTRY_SIZE)
            tl.store(kv_ptrs + dst * ENTRY_SIZE, kv, offs < ENTRY_SIZE)
        depth += 1
        node = tl.load(paths_ptr + request * paths_stride + depth, depth < path_len, other=-1)
