"""Attention metadata for a packed batch: the masks, and the KV cache entry of each token.

A layer's cache is [pages, page_size, 2, num_kv_heads, head_dim]. `page_table[slot]` maps a
request's cache indices to pages. Index tensors are int64; page tables and masks are int32.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

MASK_WORD_BITS = 32


@dataclass(slots=True)
class QueryGroup:
    """Requests with similar query lengths, which share one attention launch.

    Every query attends to its request's first `num_past` keys. The keys after those are the
    suffix: `num_prior_draft_keys` keys from earlier draft steps, then the queries' own. Bit j of a
    query's mask is set if it attends to key j of the suffix. The suffix is causal if `masks` is
    None, and from key 64 on, which only a chain reaches.

    A query attends to exactly one key for each position up to its own. A sliding window of w keeps
    the last w of them. Without `is_causal`, which requires `masks=None`, it also attends to the
    keys of its request's later queries.
    """

    slots: Tensor  # [requests]
    query_start: Tensor  # [requests] the index of a request's first token in the packed batch
    query_len: Tensor  # [requests] 0 for a padding request
    num_past: Tensor  # [requests]
    max_query_len: int
    masks: Tensor | None = None  # [tokens, words]
    num_prior_draft_keys: int = 0
    is_causal: bool = True


@dataclass(slots=True)
class AttentionMetadata:
    """One forward pass. A token outside every group is padding, and its output is undefined."""

    page_table: Tensor  # [slots, max_pages]
    slots: Tensor  # [tokens]
    positions: Tensor  # [tokens] for RoPE
    cache_index: Tensor  # [tokens] the index of the token's KV in its request; -1 skips the write
    groups: tuple[QueryGroup, ...] = ()
    memo: dict[Any, Any] = field(default_factory=dict)
    """Values that an op computes from this metadata in the first layer and reuses in the others."""


@dataclass(slots=True)
class DraftTree:
    """The tokens that one step verifies, packed by request. A chain is a tree without branches.

    A request's node 0 is its root, the last token that it emitted. Parents precede children.
    Nodes outside every request are padding, with a valid slot, token and position.
    """

    group: QueryGroup  # its masks mark each node's ancestors, and the node itself
    tokens: Tensor  # [nodes]
    parents: Tensor  # [nodes] the parent's index within the request; -1 for a root
    depths: Tensor  # [nodes] the position offsets: 0 for a root
    slots: Tensor  # [nodes]
    positions: Tensor  # [nodes] num_past + depth
    cache_index: Tensor  # [nodes] num_past + the node's index within the request; -1 for padding
    max_depth: int

    def get_packed_parents(self) -> Tensor:
        """Return [nodes], the index of each draft token's parent in the packed batch."""
        node_index = self.cache_index - self.positions + self.depths
        return torch.arange(len(node_index), device=node_index.device) - node_index + self.parents
