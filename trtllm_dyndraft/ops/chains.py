"""The `DraftTree` layout of a batch in which every request has a chain of the same length."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trtllm_dyndraft.ops.decode_step import DecodeBatch
from trtllm_dyndraft.ops.metadata import MASK_WORD_BITS, DraftTree, QueryGroup


@dataclass(frozen=True, slots=True)
class ChainLayout:
    """The tensors that depend only on `draft_len`. A batch below the maximum uses a prefix."""

    query_start: Tensor  # [requests]
    position_offsets: Tensor  # [requests, draft_len + 1]
    parents: Tensor  # [requests, draft_len + 1]
    packed_masks: Tensor  # [requests, draft_len + 1, words] int32


class ChainLayoutCache(dict[int, ChainLayout]):
    """Builds each `draft_len`'s layout once, so that CUDA graphs can capture its addresses."""

    def __init__(self, max_batch_size: int, device: torch.device) -> None:
        self._max_batch_size, self._device = max_batch_size, device

    def __missing__(self, draft_len: int) -> ChainLayout:
        num_nodes, batch_size = draft_len + 1, self._max_batch_size
        causal_mask = np.tri(
            num_nodes, -(-num_nodes // MASK_WORD_BITS) * MASK_WORD_BITS, dtype=bool
        )
        masks = np.packbits(causal_mask, axis=1, bitorder="little").view(np.int32)
        offsets = torch.arange(num_nodes, device=self._device).repeat(batch_size, 1)
        self[draft_len] = ChainLayout(
            query_start=torch.arange(batch_size, device=self._device) * num_nodes,
            position_offsets=offsets,
            parents=offsets - 1,
            packed_masks=torch.from_numpy(masks).to(self._device).repeat(batch_size, 1, 1),
        )
        return self[draft_len]

    def pack_chains(self, tokens: Tensor, num_drafted: Tensor, requests: DecodeBatch) -> DraftTree:
        """Pack [requests, draft_len + 1] tokens. Draft tokens past `num_drafted` are padding."""
        batch_size, num_nodes = tokens.shape
        layout = self[num_nodes - 1]
        offsets = layout.position_offsets[:batch_size]
        query_len = num_drafted.clamp(max=num_nodes - 1) + 1
        is_valid = offsets < query_len[:, None]
        cache_index = (requests.num_past[:, None] + offsets).where(is_valid, -1).flatten()
        group = QueryGroup(
            requests.slots,
            layout.query_start[:batch_size],
            query_len,
            requests.num_past,
            max_query_len=num_nodes,
            masks=layout.packed_masks[:batch_size].flatten(0, 1),
        )
        return DraftTree(
            group,
            tokens=tokens.flatten(),
            parents=layout.parents[:batch_size].flatten(),
            depths=offsets.flatten(),
            slots=requests.slots[:, None].expand(batch_size, num_nodes).contiguous().flatten(),
            positions=cache_index.clamp(min=0),
            cache_index=cache_index,
            max_depth=num_nodes - 1,
        )
