"""RoPE, and writes to the paged KV cache."""

from __future__ import annotations

import torch
from torch import Tensor

from trtllm_dyndraft.ops.metadata import AttentionMetadata, QueryGroup
from trtllm_dyndraft.ops.reference.elementwise import rms_norm


def apply_rope(x: Tensor, cos_sin: Tensor) -> Tensor:
    """Rotate [tokens, heads, head_dim] by [tokens, head_dim] cosines then sines (NeoX style)."""
    (x1, x2), (cos, sin) = x.chunk(2, -1), cos_sin.unsqueeze(-2).chunk(2, -1)
    return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], -1).to(x.dtype)


def rope_and_cache(
    qkv: Tensor,
    cos_sin: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    qk_norm: Tensor | None = None,
    eps: float = 0.0,
) -> Tensor:
    """Rotate queries and keys, cache keys and values, and return [tokens, heads, head_dim] queries.

    `qkv` is [tokens, (heads + 2 * num_kv_heads) * head_dim] and may be overwritten. With no query
    heads, this only fills the cache. `cos_sin` is a float32 [positions, head_dim] table for
    `apply_rope`. `qk_norm` is [2, head_dim]: the RMSNorm weights of queries and of keys.
    """
    _, page_size, _, num_kv_heads, head_dim = cache.shape
    q, k, v = qkv.view(len(qkv), -1, head_dim).tensor_split([-2 * num_kv_heads, -num_kv_heads], 1)
    if qk_norm is not None:
        q, k = rms_norm(q, qk_norm[0], eps), rms_norm(k, qk_norm[1], eps)
    q, k = (apply_rope(x, cos_sin[metadata.positions]) for x in (q, k))
    for slot, index, kv in zip(
        metadata.slots, metadata.cache_index, torch.stack([k, v], 1), strict=True
    ):
        if index >= 0:
            cache[metadata.page_table[slot, index // page_size], index % page_size] = kv
    return q


def compact_kv(cache: Tensor, page_table: Tensor, group: QueryGroup, paths: Tensor) -> None:
    """Make each accepted path contiguous: copy the KV of node paths[request, depth] to node depth.

    `cache` is [layers, pages, ...]. A path ends at its first -1.
    """
    page_size = cache.shape[2]
    request, depth = (paths > torch.arange(paths.shape[1])).nonzero().unbind(1)
    if len(request):
        index = group.num_past[request] + torch.stack([paths[request, depth], depth])
        pages, offsets = page_table[group.slots[request], index // page_size], index % page_size
        cache[:, pages[1], offsets[1]] = cache[:, pages[0], offsets[0]]
