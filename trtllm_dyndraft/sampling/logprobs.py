"""Statistics that need the target's dense log probabilities. They run outside the CUDA graph."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from trtllm_dyndraft import ops
from trtllm_dyndraft.ops.metadata import DraftTree
from trtllm_dyndraft.ops.sampling_state import SamplingState
from trtllm_dyndraft.sampling.state import SamplingStateTable

_MAX_DENSE_LOGPROBS = 1 << 24  # the number of float32 values that are materialised at a time


class NodeLogprobs(NamedTuple):
    logprobs: Tensor  # [nodes] of the sampled token
    ranks: Tensor  # [nodes] of the sampled token, from 1
    top_ids: Tensor  # [nodes, top_n] in descending order of probability
    top_logprobs: Tensor  # [nodes, top_n] -inf for a banned or truncated token


def compute_node_logprobs(
    logits: Tensor, tree: DraftTree, samples: Tensor, top_n: int, table: SamplingStateTable
) -> NodeLogprobs:
    """Return each node's logprobs, raw or processed according to its `logprobs_mode`."""
    is_processed = table.returns_processed_logprobs[tree.slots, None] > 0
    chunks = []
    for nodes in _iter_node_slices(logits):
        logprobs = logits[nodes].log_softmax(1, dtype=torch.float32)
        if logits.is_cuda or is_processed[nodes].any():  # On CUDA, `any` would be a host wait.
            processed = ops.compute_target_logprobs(logits, tree, table.state, nodes)
            logprobs = torch.where(is_processed[nodes], processed, logprobs)
        chunks.append(select_logprobs(logprobs, samples[nodes], top_n))
    return NodeLogprobs(*map(torch.cat, zip(*chunks, strict=True)))


def select_logprobs(logprobs: Tensor, tokens: Tensor, top_n: int) -> NodeLogprobs:
    """Reduce [rows, vocabulary] `logprobs` to those of `tokens` and of the `top_n` highest."""
    selected = logprobs.gather(1, tokens[:, None].clamp(min=0))
    top = logprobs.topk(min(top_n, logprobs.shape[1]))
    return NodeLogprobs(selected[:, 0], (logprobs > selected).sum(1) + 1, top.indices, top.values)


def compute_acceptance_ratios(
    logits: Tensor, tree: DraftTree, draft_probs: Tensor, state: SamplingState
) -> Tensor:
    """Return [nodes]: min(1, p(x) / q(x)) for each draft token x, and 0 for other nodes.

    Its mean over x is the sum of min(p, q). For a greedy request, p and q are one-hot. At most
    one sibling is accepted, so the ratios of siblings are scaled to a sum of at most 1.
    """
    is_draft = (tree.depths > 0) & (tree.cache_index >= 0)
    parents = tree.get_packed_parents()
    is_sampled = state.temperature[tree.slots] > 0
    ratios = torch.zeros(len(logits), device=logits.device)
    for nodes in _iter_node_slices(logits):
        logprobs = ops.compute_target_logprobs(logits, tree, state, nodes)
        rows = (parents - nodes.start).clamp(0, len(logprobs) - 1)
        sampled = (logprobs[rows, tree.tokens].exp() / draft_probs).nan_to_num().clamp(max=1)
        chunk_ratios = torch.where(is_sampled, sampled, logprobs.argmax(1)[rows] == tree.tokens)
        ratios = torch.where(is_draft & (rows + nodes.start == parents), chunk_ratios, ratios)
    parents = parents.where(is_draft, 0)
    sibling_sums = torch.zeros_like(ratios).index_add_(0, parents, ratios)
    return ratios / sibling_sums.clamp(min=1)[parents]


def _iter_node_slices(logits: Tensor) -> Iterator[slice]:
    size = max(1, _MAX_DENSE_LOGPROBS // logits.shape[1])
    return (slice(start, start + size) for start in range(0, len(logits), size))
