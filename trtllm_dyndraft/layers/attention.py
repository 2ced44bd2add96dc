"""Self-attention. The caller supplies the backend: a paged KV cache, or `distill`'s own."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from trtllm_dyndraft import ops
from trtllm_dyndraft.layers.linear import Linear
from trtllm_dyndraft.ops.metadata import AttentionMetadata

type AttentionBackend = Callable[[Attention, Tensor], Tensor]
"""Maps a layer and its [tokens, q + k + v] projection to [tokens, heads * head_dim]."""


@dataclass(slots=True, eq=False)
class Attention:
    qkv_proj: Linear
    o_proj: Linear
    cos_sin: Tensor  # [positions, head_dim]
    qk_norm: Tensor | None  # [2, head_dim]: the RMSNorm weights of the queries and of the keys
    eps: float
    sliding_window: int | None

    def forward(self, x: Tensor, backend: AttentionBackend) -> Tensor:
        """Return [tokens, hidden], or split-K partial sums for `RMSNorm.add_and_normalize`."""
        return self.o_proj.forward_split_k(backend(self, self.qkv_proj(x)))

    def write_kv(self, qkv: Tensor, cache: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Apply RoPE, cache the keys and values, and return the queries, if `qkv` has any."""
        return ops.rope_and_cache(qkv, self.cos_sin, cache, metadata, self.qk_norm, self.eps)


@dataclass(slots=True, eq=False)
class PagedAttention:
    """The `AttentionBackend` for inference.

    With `num_outputs`, every token's KV is cached, but only the first query group attends. That
    group must cover the first `num_outputs` tokens.
    """

    cache: Tensor  # [pages, page_size, 2, kv_heads, head_dim]
    metadata: AttentionMetadata
    num_outputs: int | None = None

    def __call__(self, layer: Attention, qkv: Tensor) -> Tensor:
        metadata = self.metadata
        queries = layer.write_kv(qkv, self.cache, metadata)
        if self.num_outputs is not None and self.num_outputs < len(qkv):
            queries = queries[: self.num_outputs]
            metadata = replace(metadata, groups=metadata.groups[:1], memo={})
        return ops.paged_attention(queries, self.cache, metadata, layer.sliding_window)
