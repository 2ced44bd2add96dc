"""Load-balances a query group's attention into work items, once per pass and sliding window.

A work item is one tile of a request's queries against one split of its keys (split-KV). Only the
device has the lengths, so the grid is an upper bound, and the trailing work items are empty.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trtllm_dyndraft.ops.metadata import QueryGroup
from trtllm_dyndraft.ops.triton.launch import (
    cdiv,
    get_pdl_options,
    jit_kernel,
    next_power_of_2,
    pdl_wait,
)

NUM_FIELDS = tl.constexpr(8)
# One program merges a tile's splits serially, so many or short splits cost more than they save.
MAX_SPLITS, MIN_SPLIT_KEYS = tl.constexpr(16), tl.constexpr(128)


class WorkItems(NamedTuple):
    fields: Tensor  # [work_items, NUM_FIELDS]; see `load_work_item`
    semaphores: Tensor  # [work_items, num_kv_heads] a tile's finished splits; 0 between launches


def plan_work_items(
    group: QueryGroup,
    num_tokens: int,
    heads_per_kv: int,
    num_kv_heads: int,
    block_m: int,
    num_partitions: int,
    sliding_window: int | None = None,
) -> WorkItems:
    """Split each tile of `block_m` rows into as many 1 / `num_partitions` of all work as it holds.

    At most `num_partitions` work items are therefore splits, which bounds the workspace for
    their partial outputs.
    """
    batch_size = len(group.slots)
    max_tiles = min(
        batch_size * cdiv(group.max_query_len * heads_per_kv, block_m),
        (num_tokens * heads_per_kv + batch_size * (block_m - 1)) // block_m,
    )
    max_work_items = max_tiles + num_partitions - 1
    work_items = WorkItems(
        group.slots.new_empty(max_work_items, NUM_FIELDS.value, dtype=torch.int32),
        group.slots.new_empty(max_work_items, num_kv_heads, dtype=torch.int32),
    )
    _plan_work_items_kernel[(max_work_items,)](
        *work_items, group.slots, group.query_start, group.query_len, group.num_past, batch_size,
        heads_per_kv, block_m, num_partitions,
        num_kv_heads, next_power_of_2(num_kv_heads), next_power_of_2(max(batch_size, 1024)),
        sliding_window, **get_pdl_options(group.slots.device),
    )  # fmt: skip
    return work_items


@triton.jit
def load_work_item(fields_ptr, work_item):
    """Return (slot, query_start, query_len, num_past), (m_start, split, num_splits, first_partial).

    `m_start` is the tile's first row. Its splits use the workspace entries from `first_partial`.
    """
    ptr = fields_ptr + work_item * NUM_FIELDS
    request = tl.load(ptr), tl.load(ptr + 1), tl.load(ptr + 2), tl.load(ptr + 3)
    return request, (tl.load(ptr + 4), tl.load(ptr + 5), tl.load(ptr + 6), tl.load(ptr + 7))


@jit_kernel()
def _plan_work_items_kernel(
    fields_ptr, semaphores_ptr, slots_ptr, query_start_ptr, query_len_ptr, num_past_ptr, batch_size,
    heads_per_kv, block_m, num_partitions,
    NUM_KV_HEADS: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_REQUESTS: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    work_item = tl.program_id(0)
    requests, kv_heads = tl.arange(0, BLOCK_REQUESTS), tl.arange(0, BLOCK_HEADS)
    query_lens = tl.load(query_len_ptr + requests, requests < batch_size, other=0)
    kv_lens = tl.load(num_past_ptr + requests, requests < batch_size, other=0) + query_lens
    if SLIDING_WINDOW is not None:
        kv_lens = tl.minimum(kv_lens, SLIDING_WINDOW)
    tile_counts = tl.cdiv(query_lens.to(tl.int32) * heads_per_kv, block_m)
    split_len = tl.maximum(tl.cdiv(tl.sum(tile_counts * kv_lens), num_partitions), MIN_SPLIT_KEYS)
    split_len = split_len.to(tl.int32)
    split_counts = tl.minimum(tl.maximum(kv_lens.to(tl.int32) // split_len, 1), MAX_SPLITS)

    is_earlier = tl.cumsum(tile_counts * split_counts) <= work_item
    earlier_items = tl.where(is_earlier, tile_counts * split_counts, 0)
    request, index = tl.sum(is_earlier.to(tl.int32)), work_item - tl.sum(earlier_items)
    num_splits = tl.max(tl.where(requests == request, split_counts, 1))
    num_earlier_partials = tl.sum(tl.where(split_counts > 1, earlier_items, 0))
    first_partial = num_earlier_partials + index - index % num_splits
    slot = tl.load(slots_ptr + request, request < batch_size, other=0)
    query_start = tl.load(query_start_ptr + request, request < batch_size, other=0)
    query_len = tl.load(query_len_ptr + request, request < batch_size, other=0)
    num_past = tl.load(num_past_ptr + request, request < batch_size, other=0)
    # Later tiles attend to more keys, so they are scheduled first.
    m_start = (tl.cdiv(query_len * heads_per_kv, block_m) - 1 - index // num_splits) * block_m

    pdl_wait(USE_PDL)
    split = index % num_splits
    values = slot, query_start, query_len, num_past, m_start, split, num_splits, first_partial
    for field in tl.static_range(NUM_FIELDS):
        tl.store(fields_ptr + work_item * NUM_FIELDS + field, values[field])
    tl.store(semaphores_ptr + work_item * NUM_KV_HEADS + kv_heads, 0, kv_heads < NUM_KV_HEADS)
