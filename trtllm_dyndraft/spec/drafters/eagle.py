"""Drafting with an EAGLE-3 or MTP head."""

from __future__ import annotations

import logging

import torch
from torch import Tensor

from trtllm_dyndraft import ops
from trtllm_dyndraft.config.speculative import Eagle3DecodingConfig, MTPDecodingConfig
from trtllm_dyndraft.models.decoder import Decoder
from trtllm_dyndraft.models.draft_head import DraftHead
from trtllm_dyndraft.models.loader import load_eagle3_head, load_mtp_head
from trtllm_dyndraft.ops.decode_step import DecodeBatch
from trtllm_dyndraft.ops.metadata import AttentionMetadata
from trtllm_dyndraft.spec.draft_tree import Draft, DraftFactory
from trtllm_dyndraft.spec.drafters.autoregressive import AutoregressiveDrafter
from trtllm_dyndraft.spec.drafters.base import Drafter, load_drafter
from trtllm_dyndraft.spec.pending_hidden_states import PendingBatch
from trtllm_dyndraft.spec.request_table import RequestTable
from trtllm_dyndraft.spec.step_descriptor import StepDescriptor
from trtllm_dyndraft.spec.verifier import VerifiedDraft

logger = logging.getLogger(__name__)


class HeadDrafter(AutoregressiveDrafter):
    """An EAGLE-3 or MTP head. Its KV entry p combines the target's state at p with token p + 1.

    A head has one layer, so an entry depends on no other entry: writing the KV of accepted tokens
    needs neither attention nor the MLP.
    """

    supports_trees = True

    def __init__(self, head: DraftHead, target: Decoder, max_draft_len: int) -> None:
        super().__init__(max_draft_len, target, head.config, head.num_modules)
        self._head = head
        self.aux_layer_ids, self.aux_hidden_size = head.aux_layer_ids, head.aux_hidden_size
        self.reads_final_states = not head.aux_layer_ids

    def allocate_buffers(self, table: RequestTable, max_num_tokens: int) -> None:
        super().allocate_buffers(table, max_num_tokens)
        # For each slot, the hidden state that the first pass combines with the root token.
        self._root_states = torch.zeros(
            table.num_slots, self._head.config.hidden_size, dtype=self._dtype, device=table.device
        )

    def propose_draft(
        self, requests: DecodeBatch, step: StepDescriptor, factory: DraftFactory
    ) -> Draft:
        draft = factory.create_draft(requests, step, step.shape.draft_len, self._head.token_ids)
        states = self._root_states
        for depth, (metadata, positions) in enumerate(self.iterate_draft_steps(draft, 1)):
            if draft.parent_indices is not None:
                states = ops.gather_rows(states, draft.parent_indices)
            elif depth == 0:
                states = ops.gather_rows(states, requests.slots)
            states, logits = self._head.forward(
                states, draft.frontier, self._kv_cache.tensor, metadata, depth
            )
            draft.add_level(logits, metadata.slots, positions)
        return draft

    def extend_draft_kv(self, aux_hidden_states: Tensor, verified: VerifiedDraft) -> None:
        tree, output = verified.tree, verified.verify_output
        metadata = AttentionMetadata(
            self._table.page_table, tree.slots, tree.positions, output.accepted_cache_index
        )
        slots, last_nodes = verified.draft.requests.slots, output.last_accepted_nodes
        self._write_kv(aux_hidden_states, output.next_tokens, metadata, slots, last_nodes)

    def prefill_draft_kv(self, pending: PendingBatch) -> None:
        table, last_indices = self._table, pending.last_indices
        positions = pending.positions.clamp(min=0)
        metadata = AttentionMetadata(table.page_table, pending.slots, positions, pending.positions)
        # If the step that completed a prompt drafted, it has already written a newer root state.
        slots = pending.slots[last_indices]
        is_latest = pending.positions[last_indices] + 1 == table.num_cached[slots]
        next_tokens = table.tokens[pending.slots, positions + 1].long()
        slots = slots.where(is_latest, table.padding_slot)
        self._write_kv(pending.aux_hidden_states, next_tokens, metadata, slots, last_indices)

    def _write_kv(
        self,
        aux_hidden_states: Tensor,
        next_tokens: Tensor,
        metadata: AttentionMetadata,
        slots: Tensor,
        last_indices: Tensor,
    ) -> None:
        """Cache the entries, and keep those at `last_indices` as the root states of `slots`."""
        states = self._head.combine_hidden_states(aux_hidden_states)
        self._head.write_kv(states, next_tokens, self._kv_cache.tensor, metadata)
        self._root_states.index_copy_(0, slots, ops.gather_rows(states, last_indices))


@load_drafter.register(Eagle3DecodingConfig)
def _load_eagle3(
    spec: Eagle3DecodingConfig, target: Decoder, dummy: bool, quantize: bool
) -> Drafter:
    assert spec.speculative_model and spec.max_draft_len  # The config requires both.
    layer_ids = sorted(spec.eagle3_layers_to_capture or ()) or None
    head = load_eagle3_head(
        spec.speculative_model, target, dummy=dummy, quantize=quantize, layers_to_capture=layer_ids
    )
    return HeadDrafter(head, target, spec.max_draft_len)


@load_drafter.register(MTPDecodingConfig)
def _load_mtp(spec: MTPDecodingConfig, target: Decoder, dummy: bool, quantize: bool) -> Drafter:
    """A single module is reused at every depth. Several modules draft one token each."""
    head = load_mtp_head(spec.speculative_model, target, dummy=dummy, quantize=quantize)
    num_modules = head.num_modules
    draft_len = spec.max_draft_len or max((spec.schedule or {}).values(), default=0) or num_modules
    if draft_len > num_modules and (num_modules > 1 or spec.use_mtp_vanilla):
        logger.warning(
            "max_draft_len=%d is more than the checkpoint's %d MTP heads can draft: using %d",
            draft_len,
            num_modules,
            num_modules,
        )
        draft_len = num_modules
    return HeadDrafter(head, target, draft_len)
