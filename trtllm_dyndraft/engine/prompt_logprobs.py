"""The logprobs of prompt tokens. They are computed after a step, outside the CUDA graphs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trtllm_dyndraft.engine.request import Request
from trtllm_dyndraft.engine.scheduler import ScheduledBatch
from trtllm_dyndraft.layers.linear import Linear
from trtllm_dyndraft.ops.transfer import copy_to_device
from trtllm_dyndraft.sampling.logprobs import NodeLogprobs, select_logprobs
from trtllm_dyndraft.spec.verifier import VerifiedDraft

_MAX_LOGITS_ROWS = 128  # the number of [vocabulary] rows that are materialised at a time


class PromptLogprobs(NamedTuple):
    """One step's rows, in host memory. The row of position p scores token p + 1."""

    spans: list[tuple[Request, int, int]]  # the request, start and end position of consecutive rows
    tokens: Tensor  # [rows]
    logprobs: NodeLogprobs  # [rows, ...]


def compute_prompt_logprobs(
    batch: ScheduledBatch, prefill_states: Tensor | None, verified: VerifiedDraft, lm_head: Linear
) -> PromptLogprobs | None:
    """Score the chunks and first roots of the requests that have `needs_prompt_logprobs`.

    `prefill_states` has the final states of all chunks, or is None if no chunk needs logprobs.
    """
    if prefill_states is None and not batch.prompt_logprob_indices:
        return None
    spans = [(c.request, c.start, c.end) for c in batch.chunks if c.request.needs_prompt_logprobs]
    for index in batch.prompt_logprob_indices:
        request, _ = batch.decoding[index]
        spans.append((request, request.prompt_len - 1, request.prompt_len))
    top_n = max(request.params.prompt_logprobs or 0 for request, _, _ in spans)
    parts = [
        (tokens, *select_logprobs(logits.log_softmax(1, dtype=torch.float32), tokens, top_n))
        for logits, tokens in _iter_logits(batch, prefill_states, verified, lm_head)
    ]
    tokens, *fields = (torch.cat(x).to("cpu", non_blocking=True) for x in zip(*parts, strict=True))
    return PromptLogprobs(spans, tokens, NodeLogprobs(*fields))


def _iter_logits(
    batch: ScheduledBatch, prefill_states: Tensor | None, verified: VerifiedDraft, lm_head: Linear
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield logits and the tokens that they predict: first for the chunks, then for the roots."""
    device = verified.logits.device
    if prefill_states is not None:
        rows: list[int] = []
        next_tokens, offset = [], 0
        for request, _, start, end in batch.chunks:
            if request.needs_prompt_logprobs:
                rows += range(offset, offset + end - start)
                next_tokens += request.token_ids[start + 1 : end + 1]
            offset += end - start
        columns = copy_to_device(np.array([rows, next_tokens]), device)
        for indices, tokens in columns.split(_MAX_LOGITS_ROWS, dim=1):
            yield lm_head(prefill_states[indices]), tokens
    if batch.prompt_logprob_indices:
        request_indices = copy_to_device(np.array(batch.prompt_logprob_indices), device)
        for indices in request_indices.split(_MAX_LOGITS_ROWS):
            roots = verified.tree.group.query_start[indices]
            yield verified.logits[roots], verified.verify_output.emitted_tokens[indices, 0]
