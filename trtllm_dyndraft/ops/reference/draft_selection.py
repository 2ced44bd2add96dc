"""Selects the draft tokens to verify: the top-k by acceptance probability across the batch."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from trtllm_dyndraft.core.policy import NUM_PROB_BINS, PROB_BINS_PER_OCTAVE
from trtllm_dyndraft.ops.candidates import MIN_ACCEPTANCE_PROB, Candidates, build_draft_tree
from trtllm_dyndraft.ops.decode_step import DecodeBatch
from trtllm_dyndraft.ops.metadata import DraftTree


def select_draft_tokens(
    histogram: Tensor,
    candidates: Candidates,
    requests: DecodeBatch,
    num_tokens: int,
    max_nodes: int,
    per_request: bool,
) -> tuple[DraftTree, Tensor]:
    """Pack the roots and the most probable candidates into a tree of `num_tokens` nodes.

    A request gets at most `max_nodes` nodes. If `per_request` is False, the requests get equal
    token budgets. A parent is more probable than its children, so every selection is a tree.

    Return the tree and each node's candidate column. Every eligible candidate, selected or not,
    is added to the [2, depths, NUM_PROB_BINS] `histogram` of counts and probability sums.
    """
    num_requests, is_active = len(requests), requests.max_depth.numpy() >= 0
    probs = candidates.acceptance_probs.numpy()
    sorted_columns = np.argsort(-probs, axis=1, kind="stable")[:, :max_nodes]
    sorted_probs = probs[np.arange(num_requests)[:, None], sorted_columns] * is_active[:, None]
    ranks = np.arange(sorted_columns.shape[1])
    is_over_limit = ranks > requests.max_draft_tokens.numpy()[:, None]
    sorted_probs[is_over_limit | (sorted_probs < MIN_ACCEPTANCE_PROB)] = 0
    _update_histogram(histogram.numpy(), candidates, sorted_probs[:, 1:], sorted_columns[:, 1:])

    if per_request:
        top = np.argsort(-sorted_probs, axis=None, kind="stable")[:num_tokens]
        lengths = np.bincount(top[sorted_probs.flat[top] > 0] // len(ranks), minlength=num_requests)
    else:
        lengths = np.minimum((sorted_probs > 0).sum(1), num_tokens // max(int(is_active.sum()), 1))
    starts = lengths.cumsum() - lengths

    request, node = (ranks < lengths[:, None]).nonzero()
    column = sorted_columns[request, node]
    # The extra column maps the root's parent, -1, to -1.
    node_by_column = np.full((num_requests, candidates.num_columns + 1), -1)
    node_by_column[request, column] = node
    num_past, depth = requests.num_past.numpy()[request], candidates.depths.numpy()[request, column]
    parent = node_by_column[request, candidates.parents.numpy()[request, column]]
    masks = np.int64(1) << node
    for level in range(1, depth.max(initial=0) + 1):
        (children,) = (depth == level).nonzero()
        masks[children] |= masks[starts[request[children]] + parent[children]]

    node_fields = np.zeros((8, num_tokens), np.int64)
    node_fields[5] = -1  # the `cache_index` of padding
    node_fields[:, : len(node)] = (
        candidates.tokens.numpy()[request, column],
        parent,
        depth,
        requests.slots.numpy()[request],
        num_past + depth,
        num_past + node,
        column,
        masks,
    )
    fields, query_start, query_len = map(torch.from_numpy, (node_fields, starts, lengths))
    return build_draft_tree(fields, query_start, query_len, candidates, requests, max_nodes)


def _update_histogram(
    histogram: np.ndarray, candidates: Candidates, probs: np.ndarray, columns: np.ndarray
) -> None:
    request, rank = (probs > 2.0 ** (-NUM_PROB_BINS / PROB_BINS_PER_OCTAVE)).nonzero()
    prob, column = probs[request, rank], columns[request, rank]
    # Beside a drafter, n-gram tokens exist at any draft length, so they count at depth 0. Without
    # a drafter, the draft length is the length of the n-gram chain.
    uses_depth = (column > candidates.match_len) | (candidates.num_draft_steps == 0)
    depth = candidates.depths.numpy()[request, column] * uses_depth
    prob_bin = (-PROB_BINS_PER_OCTAVE * np.log2(prob)).astype(np.int64)
    index = (depth, np.minimum(prob_bin, NUM_PROB_BINS - 1))
    np.add.at(histogram[0], index, 1)
    np.add.at(histogram[1], index, prob)
