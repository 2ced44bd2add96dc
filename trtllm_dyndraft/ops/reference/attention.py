"""Attention over the paged KV cache, one query at a time."""

from __future__ import annotations

import torch
from torch import Tensor

from trtllm_dyndraft.ops.metadata import MASK_WORD_BITS, AttentionMetadata, QueryGroup


def paged_attention(
    queries: Tensor, cache: Tensor, metadata: AttentionMetadata, sliding_window: int | None = None
) -> Tensor:
    """Return softmax(q k^T / sqrt(head_dim)) v as [tokens, heads * head_dim].

    `queries` is [tokens, heads, head_dim]. With `sliding_window`, a query at position p attends
    only to positions above p - sliding_window. A tree node's position is `num_past` plus its
    depth, whatever its cache index.

    A non-finite key or value affects only the queries that attend to it.
    """
    (_, page_size, _, num_kv_heads, head_dim), out = cache.shape, torch.zeros_like(queries)
    for group in metadata.groups:
        for request, slot in enumerate(group.slots):
            query_len = int(group.query_len[request])
            for query in range(query_len):
                token = int(group.query_start[request]) + query
                indices = _get_visible_keys(group, int(group.num_past[request]), query, token)
                if sliding_window is not None:
                    indices = indices[-sliding_window:]
                if not group.is_causal:
                    later_keys = indices[-1] + torch.arange(1, query_len - query)
                    indices = torch.cat([indices, later_keys])
                pages = metadata.page_table[slot, indices // page_size]
                k, v = cache[pages, indices % page_size].double().permute(1, 2, 0, 3)
                q = queries[token].double().view(num_kv_heads, -1, head_dim)
                out[token] = ((q @ k.mT / head_dim**0.5).softmax(-1) @ v).flatten(0, 1)
    return out.flatten(1)


def _get_visible_keys(group: QueryGroup, num_past: int, query: int, token: int) -> Tensor:
    """Return the cache indices that a query attends to: one for each position up to its own."""
    offsets = torch.arange(group.num_prior_draft_keys + query + 1)
    if group.masks is not None:
        words = group.masks[token, offsets // MASK_WORD_BITS]
        offsets = offsets[(words >> offsets % MASK_WORD_BITS) & 1 == 1]
    return torch.cat([torch.arange(num_past), num_past + offsets])
