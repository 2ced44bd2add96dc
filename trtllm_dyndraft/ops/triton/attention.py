"""One split-KV flash attention kernel for prefill, decode and tree verification.

A tile's BLOCK_M rows are (token, query head) pairs of one request and one KV head, so that the
query heads of a GQA group share each load of BLOCK_N keys and values.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trtllm_dyndraft.config.speculative import MAX_TREE_NODES
from trtllm_dyndraft.ops.metadata import AttentionMetadata, QueryGroup
from trtllm_dyndraft.ops.triton.attention_work_items import load_work_item, plan_work_items
from trtllm_dyndraft.ops.triton.launch import (
    get_num_sms,
    get_pdl_options,
    get_shared_memory_per_sm,
    jit_kernel,
    next_power_of_2,
    pdl_wait,
    to_mask,
)

PROGRAMS_PER_SM = 2


class AttentionConfig(NamedTuple):
    block_m: int  # query rows
    block_n: int  # keys
    num_warps: int
    num_stages: int


def paged_attention(
    queries: Tensor, cache: Tensor, metadata: AttentionMetadata, sliding_window: int | None = None
) -> Tensor:
    total_tokens, num_heads, head_dim = queries.shape
    _, page_size, _, num_kv_heads, _ = cache.shape
    page_table, heads_per_kv = metadata.page_table, num_heads // num_kv_heads
    out = queries.new_empty(total_tokens, num_heads * head_dim)
    block_d = max(next_power_of_2(head_dim), 16)
    num_partitions = max(PROGRAMS_PER_SM * get_num_sms(out.device) // num_kv_heads, 1)
    if sliding_window is not None and sliding_window >= page_table.shape[1] * page_size:
        sliding_window = None
    for group in metadata.groups:
        masks, memo_key = group.masks, (id(group), sliding_window)
        num_tokens = min(
            total_tokens if masks is None else len(masks), len(group.slots) * group.max_query_len
        )
        block_m, block_n, num_warps, num_stages = _select_attention_config(
            group, num_tokens, queries, num_kv_heads
        )
        if is_new_plan := memo_key not in metadata.memo:
            metadata.memo[memo_key] = plan_work_items(
                group, num_tokens, heads_per_kv, num_kv_heads, block_m, num_partitions,
                sliding_window,
            )  # fmt: skip
        work_items = metadata.memo[memo_key]

        # The split-KV workspace: an output and a base-2 log-sum-exp for each row of each split.
        partial_out = out.new_empty(num_partitions * num_kv_heads * block_m, block_d)
        lse = out.new_empty(len(partial_out), dtype=torch.float32)
        _paged_attention_kernel[(work_items.semaphores.numel(),)](
            queries, queries.stride(0), cache, out, partial_out, lse,
            page_table, page_table.stride(0), *work_items, int(is_new_plan),
            group.num_prior_draft_keys,
            page_table if masks is None else masks, 0 if masks is None else masks.shape[1],
            math.log2(math.e) / math.sqrt(head_dim), num_kv_heads, heads_per_kv, head_dim,
            page_size, block_m, block_n, block_d, sliding_window, group.is_causal,
            num_warps=num_warps, num_stages=num_stages, **get_pdl_options(out.device),
        )  # fmt: skip
    return out


def _select_attention_config(
    group: QueryGroup, num_tokens: int, queries: Tensor, num_kv_heads: int
) -> AttentionConfig:
    """Return the configuration that measured fastest on Hopper."""
    (_, num_heads, head_dim), batch_size, device = queries.shape, len(group.slots), queries.device
    heads_per_kv = num_heads // num_kv_heads
    num_rows, max_request_rows = num_tokens * heads_per_kv, group.max_query_len * heads_per_kv
    if head_dim > 128 or queries.itemsize > 2:  # No shared memory is left for pipelining.
        return AttentionConfig(32, 32, 4, 1)
    if num_rows <= 128:
        return AttentionConfig(16, 64, 4, 5)
    is_long_prefill = group.masks is None and max_request_rows > 128
    if is_long_prefill and get_shared_memory_per_sm(device) > 200_000:
        return AttentionConfig(256, 64, 8, 5)
    # Small programs keep more loads in flight, provided that there are enough to fill the SMs.
    if batch_size * num_kv_heads > 3 * get_num_sms(device):
        if max_request_rows <= 16:
            return AttentionConfig(16, 32, 2, 5)
        has_trees = group.masks is not None and group.max_query_len <= MAX_TREE_NODES
        if has_trees and num_rows <= 16 * batch_size:
            return AttentionConfig(32, 32, 2, 5)
    return AttentionConfig(64, 32, 4, 5)


@jit_kernel("q_ptr q_stride cache_ptr out_ptr partial_out_ptr lse_ptr work_items_ptr")
def _paged_attention_kernel(
    q_ptr, q_stride, cache_ptr, out_ptr, partial_out_ptr, lse_ptr,
    page_table_ptr, page_table_stride, work_items_ptr, semaphores_ptr, is_new_plan,
    num_prior_draft_keys, masks_ptr, num_mask_words, qk_scale,
    NUM_KV_HEADS: tl.constexpr, HEADS_PER_KV: tl.constexpr, HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr, IS_CAUSAL: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    if is_new_plan:  # The preceding kernel writes the work items.
        pdl_wait(USE_PDL, launch_dependents=False)
    request, tile = load_work_item(work_items_ptr, tl.program_id(0) // NUM_KV_HEADS)
    slot, query_start, query_len, num_past = request
    m_start, split, num_splits, first_partial = tile
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    pages_ptr = page_table_ptr + slot.to(tl.int64) * page_table_stride
    offs_m, offs_d = m_start + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    query, head = offs_m // HEADS_PER_KV, kv_head * HEADS_PER_KV + offs_m % HEADS_PER_KV
    token = (query_start + query).to(tl.int64)
    mask_m = (offs_m < query_len * HEADS_PER_KV) & to_mask(query_len > 0)
    word_ptrs = masks_ptr + token * num_mask_words
    # Loading these in the loop would route the scores through shared memory in every iteration.
    low_bits = tl.load(word_ptrs, mask_m & to_mask(num_mask_words > 0), other=-1)[:, None]
    high_bits = tl.load(word_ptrs + 1, mask_m & to_mask(num_mask_words > 1), other=-1)[:, None]
    pdl_wait(USE_PDL)
    if query_len == 0:
        return

    kv_len = num_past + num_prior_draft_keys
    if IS_CAUSAL:  # Parents precede children, so the causal bound also holds for a tree.
        kv_len += tl.minimum((m_start + BLOCK_M - 1) // HEADS_PER_KV + 1, query_len)
        last_query = query
    else:
        kv_len += query_len
        last_query = tl.zeros_like(query) + query_len - 1
    first_masked_key = num_past + tl.where(
        num_mask_words > 0, 0, num_prior_draft_keys + m_start // HEADS_PER_KV
    )
    first_block = 0
    if SLIDING_WINDOW is not None:
        window_start, low_bits, high_bits = _apply_sliding_window(
            (num_prior_draft_keys + query)[:, None], low_bits, high_bits, SLIDING_WINDOW
        )
        first_block = tl.maximum(num_past + tl.min(window_start), 0) // BLOCK_N
        max_window_start = num_past + tl.max(window_start)
    num_blocks = tl.cdiv(kv_len, BLOCK_N) - first_block
    kv_start = (first_block + num_blocks * split // num_splits) * BLOCK_N
    kv_end = tl.minimum(kv_len, (first_block + num_blocks * (split + 1) // num_splits) * BLOCK_N)
    q_mask = mask_m[:, None] & (offs_d < HEAD_DIM)
    q = tl.load(q_ptr + (token * q_stride + head * HEAD_DIM)[:, None] + offs_d, q_mask, other=0)
    row_max = tl.full([BLOCK_M], -1e30, tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for n_start in range(kv_start, kv_end, BLOCK_N):
        offs_n = n_start + tl.arange(0, BLOCK_N)
        page = tl.load(pages_ptr + offs_n // PAGE_SIZE, offs_n < kv_end, other=0).to(tl.int64)
        entry = page * PAGE_SIZE + offs_n % PAGE_SIZE
        k_ptrs = cache_ptr + ((entry * 2 * NUM_KV_HEADS + kv_head) * HEAD_DIM)[:, None] + offs_d
        kv_mask = (offs_n < kv_end)[:, None] & (offs_d < HEAD_DIM)
        k = tl.load(k_ptrs, kv_mask, other=0)
        v = tl.load(k_ptrs + NUM_KV_HEADS * HEAD_DIM, kv_mask, other=0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        needs_mask = n_start + BLOCK_N > first_masked_key
        if SLIDING_WINDOW is not None:
            needs_mask |= n_start < max_window_start
        if needs_mask:
            offset = offs_n[None, :] - num_past
            bit = tl.where(offset < 32, low_bits, high_bits) >> (offset & 31) & 1
            is_ancestor = (bit != 0) | (offset < 0) | (offset >= 64)
            is_visible = is_ancestor & (offset <= num_prior_draft_keys + last_query[:, None])
            if SLIDING_WINDOW is not None:
                is_visible &= offset >= window_start
            scores = tl.where(is_visible, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * qk_scale)
        p, alpha = tl.exp2(scores * qk_scale - new_max[:, None]), tl.exp2(row_max - new_max)
        row_sum, row_max = row_sum * alpha + tl.sum(p, 1), new_max
        acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None], input_precision="ieee")

    row_sum = tl.maximum(row_sum, 1e-30)  # All keys of a split may be masked for a row.
    out = (acc / row_sum[:, None]).to(out_ptr.dtype.element_ty)
    out_ptrs = out_ptr + (token * NUM_KV_HEADS * HEADS_PER_KV + head)[:, None] * HEAD_DIM + offs_d
    if num_splits == 1:
        tl.store(out_ptrs, out, q_mask)
    else:
        tile_index, split_stride = first_partial * NUM_KV_HEADS + kv_head, NUM_KV_HEADS * BLOCK_M
        rows = tile_index * BLOCK_M + tl.arange(0, BLOCK_M)
        partial_ptrs = partial_out_ptr + (rows + split * split_stride)[:, None] * BLOCK_D + offs_d
        tl.store(partial_ptrs, out, q_mask)
        tl.store(lse_ptr + rows + split * split_stride, row_max + tl.log2(row_sum))
        tl.debug_barrier()  # Every thread's stores precede the one thread's atomic.
        if tl.atomic_add(semaphores_ptr + tile_index, 1) == num_splits - 1:  # the last to finish
            tl.store(semaphores_ptr + tile_index, 0)
            merged = _merge_splits(
                partial_out_ptr, lse_ptr, rows[:, None], split_stride, num_splits, offs_d, q_mask
            )
            tl.store(out_ptrs, merged.to(out_ptr.dtype.element_ty), q_mask)


@triton.jit
def _apply_sliding_window(query_offset, low_bits, high_bits, SLIDING_WINDOW: tl.constexpr):
    """Return each query's lowest visible key offset from `num_past`, and its new mask words.

    A node's offset is at least its depth, so a lower bound on offsets masks no visible key. It
    misses only a tree's ancestors that are outside the window, whose bits are cleared instead.
    """
    bits = (high_bits.to(tl.int64) << 32) | low_bits.to(tl.uint32).to(tl.int64)
    earlier_bits = ~(tl.full([1, 1], -1, tl.int64) << tl.minimum(query_offset, 63).to(tl.int64))
    num_non_ancestors = _count_bits(~bits & earlier_bits)
    window_start = query_offset - num_non_ancestors + 1 - SLIDING_WINDOW
    if SLIDING_WINDOW < 64:
        num_expired = tl.where(num_non_ancestors > 0, window_start, 0)
        for index in range(tl.max(num_expired)):
            bits = tl.where(index < num_expired, bits & (bits - 1), bits)
    return window_start, bits.to(tl.int32), (bits >> 32).to(tl.int32)


@triton.jit
def _count_bits(bits):
    """Return the popcount of a non-negative int64. The interpreter has no `libdevice.popc`."""
    bits -= (bits >> 1) & 0x5555555555555555
    bits = (bits & 0x3333333333333333) + ((bits >> 2) & 0x3333333333333333)
    bits = (bits + (bits >> 4)) & 0x0F0F0F0F0F0F0F0F
    return ((bits * 0x0101010101010101) >> 56).to(tl.int32)


@triton.jit
def _merge_splits(partial_out_ptr, lse_ptr, rows, split_stride, num_splits, offs_d, mask):
    """Return the mean of the splits' outputs, weighted by exp2(lse)."""
    row_max, row_sum = tl.full(rows.shape, -1e30, tl.float32), tl.zeros(rows.shape, tl.float32)
    acc = tl.zeros(mask.shape, tl.float32)
    for split in tl.range(num_splits, num_stages=4):
        split_rows = rows + split * split_stride
        lse = tl.load(lse_ptr + split_rows, cache_modifier=".cg")
        partial_ptrs = partial_out_ptr + split_rows * offs_d.shape[1] + offs_d
        partial_out = tl.load(partial_ptrs, mask, other=0, cache_modifier=".cg")
        new_max = tl.maximum(row_max, lse)
        weight, alpha = tl.exp2(lse - new_max), tl.exp2(row_max - new_max)
        acc = acc * alpha + partial_out * weight
        row_sum, row_max = row_sum * alpha + weight, new_max
    return acc / row_sum
