"""In-place RoPE and KV cache writes, with angles and cache entries computed once per pass."""

from __future__ import annotations

import torch
from torch import Tensor

from trtllm_dyndraft.ops.metadata import AttentionMetadata
from trtllm_dyndraft.ops.reference.elementwise import rms_norm


def rope_and_cache(
    qkv: Tensor,
    cos_sin: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    qk_norm: Tensor | None = None,
    eps: float = 0.0,
) -> Tensor:
    _, page_size, _, num_kv_heads, head_dim = cache.shape
    if id(cos_sin) not in metadata.memo:
        cos, sin = cos_sin[metadata.positions, None].chunk(2, dim=-1)
        cached_tokens = (metadata.cache_index >= 0).nonzero()[:, 0]
        index = metadata.cache_index[cached_tokens]
        pages = metadata.page_table[metadata.slots[cached_tokens], index // page_size]
        metadata.memo[id(cos_sin)] = (
            torch.cat([cos, cos], -1),
            torch.cat([-sin, sin], -1),
            slice(None) if len(cached_tokens) == len(qkv) else cached_tokens,
            pages * page_size + index % page_size,
        )
    cos, sin, cached_tokens, entries = metadata.memo[id(cos_sin)]

    heads = qkv.view(len(qkv), -1, head_dim)
    num_heads = heads.shape[1] - 2 * num_kv_heads
    qk = heads[:, : num_heads + num_kv_heads]
    if qk_norm is not None:
        qk.copy_(rms_norm(qk, qk_norm[[0] * num_heads + [1] * num_kv_heads], eps))
    qk_fp32 = qk.float()
    qk.copy_(torch.addcmul(qk_fp32 * cos, qk_fp32.roll(head_dim // 2, -1), sin))
    kv = heads[cached_tokens, num_heads:]
    cache.view(-1, 2 * num_kv_heads, head_dim).index_copy_(0, entries, kv)
    return heads[:, :num_heads]
