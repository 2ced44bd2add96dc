"""Paged attention as a few calls of `scaled_dot_product_attention` on gathered pages."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from trtllm_dyndraft.ops.cpu.attention_blocks import (
    MAX_BATCHED_KEYS,
    MAX_BATCHED_QUERIES,
    AttentionBlock,
    AttentionBlockBuilder,
)
from trtllm_dyndraft.ops.metadata import AttentionMetadata

MAX_MEMO_BYTES = 64 << 20  # of biases for one sliding window; above it, each layer rebuilds them

_attend_dense = functools.partial(functional.scaled_dot_product_attention, enable_gqa=True)


def paged_attention(
    queries: Tensor, cache: Tensor, metadata: AttentionMetadata, sliding_window: int | None = None
) -> Tensor:
    blocks = metadata.memo.get(("blocks", sliding_window))
    blocks = blocks or _build_and_memoize_blocks(queries, cache, metadata, sliding_window)
    out = _attend_blocks(queries, cache, blocks, _attend_dense)
    if not torch.equal(out, out):  # the fastest test for a NaN
        blocks = AttentionBlockBuilder(queries, cache, metadata, sliding_window).build_blocks()
        out = _attend_blocks(queries, cache, blocks, _attend_isolating_nan)
    return out


def estimate_workspace_bytes(
    max_num_tokens: int,
    max_seq_len: int,
    max_draft_len: int,
    heads_per_kv: int,
    kv_size: int,
    itemsize: int,
) -> int:
    """Bound the biases and gathered KV of a forward pass. `kv_size` is num_kv_heads * head_dim."""
    bias_bytes = heads_per_kv * itemsize  # per query and key
    # Sliding-window layers and full-attention layers each have a memo.
    memo_bytes = 2 * min(MAX_MEMO_BYTES, max_num_tokens * max_seq_len * bias_bytes)
    num_queries = max(MAX_BATCHED_QUERIES, max_draft_len + 1)
    # One block is still allocated while the next is built, with boolean and 32-bit intermediates.
    bytes_per_key = num_queries * (2 * bias_bytes + 12) + 8 * kv_size * itemsize
    return memo_bytes + max(max_seq_len, MAX_BATCHED_KEYS) * bytes_per_key


def _attend_blocks(
    queries: Tensor, cache: Tensor, blocks: Iterable[AttentionBlock], attend: Callable[..., Tensor]
) -> Tensor:
    (num_tokens, _, head_dim), num_kv_heads = queries.shape, cache.shape[3]
    queries = queries.reshape(-1, head_dim)
    out = queries.new_zeros(len(queries) + 1, head_dim)  # Padding is written to the last row.
    for block in blocks:
        batch_size, _, num_rows, _ = block.bias.shape
        kv = cache.index_select(0, block.pages).view(batch_size, -1, 2, num_kv_heads, head_dim)
        k, v = kv.permute(2, 0, 3, 1, 4)
        q = queries.index_select(0, block.query_rows).view(batch_size, -1, num_rows, head_dim)
        out.index_copy_(0, block.output_rows, attend(q, k, v, block.bias).reshape(-1, head_dim))
    return out[:-1].view(num_tokens, -1)


def _attend_isolating_nan(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Return NaN only for the queries that attend to a non-finite entry. Overwrite `k` and `v`.

    An additive `bias` cannot mask such an entry, so it is zeroed first.
    """
    is_invalid = ~(k.isfinite() & v.isfinite()).all(-1, keepdim=True)
    out = _attend_dense(q, k.nan_to_num_(0, 0, 0), v.nan_to_num_(0, 0, 0), bias)
    # A zero query weights all visible keys equally.
    invalid_fraction = _attend_dense(torch.zeros_like(q), k, v.copy_(is_invalid), bias)
    return out.masked_fill_(invalid_fraction > 0, torch.nan)


def _build_and_memoize_blocks(
    queries: Tensor, cache: Tensor, metadata: AttentionMetadata, sliding_window: int | None
) -> Iterator[AttentionBlock]:
    blocks, num_bytes = [], 0
    for block in AttentionBlockBuilder(queries, cache, metadata, sliding_window).build_blocks():
        yield block
        num_bytes += block.bias.untyped_storage().nbytes()
        if num_bytes <= MAX_MEMO_BYTES:
            blocks.append(block)
    if num_bytes <= MAX_MEMO_BYTES:
        metadata.memo["blocks", sliding_window] = blocks
