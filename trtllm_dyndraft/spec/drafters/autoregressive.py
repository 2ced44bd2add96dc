"""The base class of drafters that run one forward pass per level."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from trtllm_dyndraft.ops.metadata import AttentionMetadata, QueryGroup
from trtllm_dyndraft.spec.draft_tree import Draft
from trtllm_dyndraft.spec.drafters.base import KVCacheDrafter


class AutoregressiveDrafter(KVCacheDrafter):
    """Runs one forward pass on each frontier, and caches it after the previous frontier."""

    def get_num_lookahead_tokens(self, draft_len: int, beam_width: int) -> int:
        return draft_len * beam_width

    def iterate_draft_steps(
        self, draft: Draft, position_shift: int
    ) -> Iterator[tuple[AttentionMetadata, Tensor]]:
        """Yield each pass's metadata, and the target's positions of the frontier's tokens.

        The drafter's position of a token is the target's minus `position_shift`.
        """
        requests, width, batch_size = draft.requests, draft.beam_width, len(draft.requests)
        indices = torch.arange(
            max(draft.draft_len, batch_size) * width, device=requests.slots.device
        )
        depths = indices[: draft.draft_len, None]
        is_active = depths < requests.max_depth  # [draft_len, requests]
        num_past = (requests.num_past - position_shift).clamp(min=0)
        offsets = indices[: draft.draft_len * width].view(-1, 1, width)
        cache_index = (num_past[:, None] + offsets).where(is_active[..., None], -1).flatten(1)
        positions = ((num_past + depths) * is_active).repeat_interleave(width, dim=1)
        slots, query_len = requests.slots.repeat_interleave(width), is_active * width
        query_start, target_positions = indices[:batch_size] * width, positions + position_shift
        for depth in range(draft.draft_len):
            group = QueryGroup(
                requests.slots,
                query_start,
                query_len[depth],
                num_past,
                width,
                draft.masks,
                num_prior_draft_keys=depth * width,
            )
            metadata = AttentionMetadata(
                self._table.page_table, slots, positions[depth], cache_index[depth], (group,)
            )
            yield metadata, target_positions[depth]
