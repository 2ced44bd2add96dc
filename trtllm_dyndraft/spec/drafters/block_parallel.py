"""Drafting with a DFlash, DFlash 2 or DSpark head."""

from __future__ import annotations

import logging

import torch
from torch import Tensor

from trtllm_dyndraft.config.speculative import BlockDecodingConfig
from trtllm_dyndraft.models.decoder import Decoder
from trtllm_dyndraft.models.dflash import DFlashHead, load_dflash_head
from trtllm_dyndraft.models.dflash_config import DFlashConfig
from trtllm_dyndraft.ops.decode_step import DecodeBatch
from trtllm_dyndraft.ops.metadata import AttentionMetadata, QueryGroup
from trtllm_dyndraft.spec.draft_tree import Draft, DraftFactory
from trtllm_dyndraft.spec.drafters.base import Drafter, KVCacheDrafter, load_drafter
from trtllm_dyndraft.spec.pending_hidden_states import PendingBatch
from trtllm_dyndraft.spec.request_table import RequestTable
from trtllm_dyndraft.spec.step_descriptor import StepDescriptor
from trtllm_dyndraft.spec.verifier import VerifiedDraft

logger = logging.getLogger(__name__)


class BlockParallelDrafter(KVCacheDrafter):
    """Runs one block of `draft_len` draft rows per request, and builds all levels from it.

    A block's KV occupies the cache entries from the root on, until accepted tokens replace it.
    """

    supports_trees = True
    max_draft_steps = 1

    def __init__(self, head: DFlashHead, target: Decoder, max_draft_len: int) -> None:
        backbone, layer_config = head.backbone, head.backbone.layer_config
        super().__init__(max_draft_len, target, layer_config, layer_config.num_layers)
        self._head, self._first_draft_row = head, backbone.config.first_draft_row
        self.aux_layer_ids = backbone.config.target_layer_ids
        self.aux_hidden_size = backbone.aux_hidden_size

    def get_num_lookahead_tokens(self, draft_len: int, beam_width: int) -> int:
        return draft_len

    def allocate_buffers(self, table: RequestTable, max_num_tokens: int) -> None:
        super().allocate_buffers(table, max_num_tokens)
        num_indices = max(table.num_slots, self.max_draft_len + 1)
        self._indices = torch.arange(num_indices, device=table.device)

    def propose_draft(
        self, requests: DecodeBatch, step: StepDescriptor, factory: DraftFactory
    ) -> Draft:
        draft_len, batch_size = step.shape.draft_len, len(requests)
        draft = factory.create_draft(requests, step, draft_len, self._head.token_ids)
        block_len, is_active = self._first_draft_row + draft_len, requests.max_depth > 0
        positions = requests.num_past[:, None] + self._indices[:block_len]
        query_start, query_len = self._indices[:batch_size] * block_len, is_active * block_len
        metadata = AttentionMetadata(
            self._table.page_table,
            requests.slots.repeat_interleave(block_len),
            positions.flatten(),
            positions.where(is_active[:, None], -1).flatten(),
            (QueryGroup(requests.slots, query_start, query_len, requests.num_past, block_len),),
        )
        score_level = self._head.forward(
            requests.root_tokens, draft_len, self._kv_cache.tensor, metadata
        )
        slots = requests.slots.repeat_interleave(draft.beam_width)
        level_positions = positions.T.repeat_interleave(draft.beam_width, dim=1)
        for depth in range(draft_len):
            logits = score_level(depth, draft.frontier.view(batch_size, -1))
            draft.add_level(logits.flatten(0, 1), slots, level_positions[depth])
        return draft

    def extend_draft_kv(self, aux_hidden_states: Tensor, verified: VerifiedDraft) -> None:
        tree, cache_index = verified.tree, verified.verify_output.accepted_cache_index
        metadata = AttentionMetadata(
            self._table.page_table, tree.slots, tree.positions, cache_index
        )
        self._head.write_kv(aux_hidden_states, self._kv_cache.tensor, metadata)

    def prefill_draft_kv(self, pending: PendingBatch) -> None:
        metadata = AttentionMetadata(
            self._table.page_table, pending.slots, pending.positions.clamp(min=0), pending.positions
        )
        self._head.write_kv(pending.aux_hidden_states, self._kv_cache.tensor, metadata)


@load_drafter.register(BlockDecodingConfig)
def _load_block_head(
    spec: BlockDecodingConfig, target: Decoder, dummy: bool, quantize: bool
) -> Drafter:
    if not spec.speculative_model:
        raise ValueError(
            f"{spec.decoding_type} decoding needs speculative_model on the embedded engine"
        )
    overrides = spec.model_dump(include=set(DFlashConfig.model_fields), exclude_none=True)
    head = load_dflash_head(
        spec.speculative_model, target, dummy=dummy, quantize=quantize, overrides=overrides
    )
    assert spec.max_draft_len  # The config requires it.
    config = head.backbone.config
    if spec.max_draft_len > config.max_draft_len:
        logger.warning(
            "max_draft_len=%d is more than a head with block_size=%d can draft: using %d",
            spec.max_draft_len,
            config.block_size,
            config.max_draft_len,
        )
    return BlockParallelDrafter(head, target, min(spec.max_draft_len, config.max_draft_len))
