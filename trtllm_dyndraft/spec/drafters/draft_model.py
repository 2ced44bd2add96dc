"""Drafting with a smaller decoder that has the target's tokenizer."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from trtllm_dyndraft.config.speculative import DraftTargetDecodingConfig
from trtllm_dyndraft.models.decoder import Decoder
from trtllm_dyndraft.models.loader import load_draft_model
from trtllm_dyndraft.ops.decode_step import DecodeBatch
from trtllm_dyndraft.ops.metadata import AttentionMetadata, QueryGroup
from trtllm_dyndraft.ops.transfer import copy_to_device
from trtllm_dyndraft.spec.draft_tree import Draft, DraftFactory
from trtllm_dyndraft.spec.drafters.autoregressive import AutoregressiveDrafter
from trtllm_dyndraft.spec.drafters.base import Drafter, load_drafter
from trtllm_dyndraft.spec.pending_hidden_states import PendingBatch
from trtllm_dyndraft.spec.request_table import RequestTable
from trtllm_dyndraft.spec.step_descriptor import StepDescriptor
from trtllm_dyndraft.spec.verifier import VerifiedDraft


class DraftModelDrafter(AutoregressiveDrafter):
    """Drafts with a separate decoder. `aux_hidden_size` is 0: pending entries hold positions."""

    max_kv_lag = 2  # the last token of a draft, and the root of a request's final step

    def __init__(self, model: Decoder, target: Decoder, max_draft_len: int) -> None:
        super().__init__(max_draft_len, target, model.config, model.config.num_layers)
        self._model, self._token_ids = model, None
        if model.config.vocab_size < target.config.vocab_size:
            self._token_ids = torch.arange(model.config.vocab_size, device=target.device)

    def allocate_buffers(self, table: RequestTable, max_num_tokens: int) -> None:
        super().allocate_buffers(table, max_num_tokens)
        self._num_cached = torch.zeros_like(table.num_cached)  # [slots] in the draft model's KV

    def add_requests(self, slots: Tensor) -> None:
        self._num_cached.index_fill_(0, slots, 0)

    def propose_draft(
        self, requests: DecodeBatch, step: StepDescriptor, factory: DraftFactory
    ) -> Draft:
        draft = factory.create_draft(requests, step, step.shape.draft_len, self._token_ids)
        for depth, (metadata, positions) in enumerate(self.iterate_draft_steps(draft, 0)):
            if depth:
                hidden, _ = self._model.forward(draft.frontier, self._kv_cache.tensor, metadata)
            else:
                # The previous draft's last token was never an input, but may have been accepted.
                # The first pass therefore also runs the token before the root.
                query_len = 2 * metadata.groups[0].query_len
                query_start = 2 * metadata.groups[0].query_start
                num_past = (requests.num_past - 1).clamp(min=0)
                group = QueryGroup(requests.slots, query_start, query_len, num_past, 2)
                hidden = self._forward_spans(group, 2 * len(requests))[1::2].contiguous()
            draft.add_level(self._model.lm_head(hidden), metadata.slots, positions)
        return draft

    def extend_draft_kv(self, aux_hidden_states: Tensor, verified: VerifiedDraft) -> None:
        """Advance the cached length: the draft passes have already written the KV."""
        requests = verified.draft.requests
        slots = requests.slots.where(requests.max_depth > 0, self._table.padding_slot)
        self._num_cached[slots] = (self._table.num_cached[slots] - 1).clamp(min=0)

    def prefill_draft_kv(self, pending: PendingBatch) -> None:
        # A step that drafts leaves one more token uncached, which has no pending entry.
        span_lens = pending.counts + 1
        slots = pending.slots[pending.last_indices]
        spans = np.stack([span_lens.cumsum() - span_lens, span_lens])
        query_start, max_query_lens = copy_to_device(spans, slots.device)
        end = pending.positions[pending.last_indices] + 1
        # After a prefix cache hit, the KV before the span exists although `_num_cached` is 0.
        num_past = self._num_cached[slots].maximum(end - max_query_lens)
        query_len = (end - num_past).clamp(min=0)
        group = QueryGroup(slots, query_start, query_len, num_past, int(span_lens.max()))
        self._forward_spans(group, int(span_lens.sum()))
        self._num_cached[slots] = num_past + query_len

    def _forward_spans(self, group: QueryGroup, num_tokens: int) -> Tensor:
        """Run the model on the spans of the token table that `group` describes."""
        indices = torch.arange(num_tokens, device=group.slots.device)
        request_indices = torch.searchsorted(group.query_start, indices, right=True) - 1
        offsets, slots = indices - group.query_start[request_indices], group.slots[request_indices]
        cache_index = (group.num_past[request_indices] + offsets).where(
            offsets < group.query_len[request_indices], -1
        )
        positions = cache_index.clamp(min=0)
        metadata = AttentionMetadata(
            self._table.page_table, slots, positions, cache_index, (group,)
        )
        tokens = self._table.tokens[slots, positions].long()
        return self._model.forward(tokens, self._kv_cache.tensor, metadata)[0]


@load_drafter.register(DraftTargetDecodingConfig)
def _load_draft_model(
    spec: DraftTargetDecodingConfig, target: Decoder, dummy: bool, quantize: bool
) -> Drafter:
    assert spec.speculative_model and spec.max_draft_len  # The config requires both.
    model = load_draft_model(spec.speculative_model, target, dummy=dummy, quantize=quantize)
    return DraftModelDrafter(model, target, spec.max_draft_len)
