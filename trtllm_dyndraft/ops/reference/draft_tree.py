"""Builds each request's candidate tree, and trains the calibration model of `ops.candidates`."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from trtllm_dyndraft.ops.candidates import (
    CERTAIN_MATCH_LENGTH,
    GLOBAL_BIAS_OFFSET,
    MATCH_BINS_OFFSET,
    MAX_CONDITIONAL_PROB,
    NUM_CONFIDENCE_BINS,
    NUM_DEPTH_BINS,
    NUM_LENGTH_BINS,
    RANK_ABSENT,
    RANK_FIRST,
    RANK_LOWER,
    REQUEST_BIAS_OFFSET,
    REQUEST_BIAS_SCALE_OFFSET,
    TENTATIVE_MATCH_LENGTH,
    Beam,
    Calibration,
    Candidates,
)
from trtllm_dyndraft.ops.decode_step import NUM_EMITTED, DecodeBatch, VerifyOutput


def init_draft_tree(
    weights: Tensor,
    candidates: Candidates,
    requests: DecodeBatch,
    match: tuple[Tensor, Tensor] | None,
) -> Beam:
    """Write the roots and the chains of `find_ngram_match`, and return the first beam."""
    tokens, parents, depths, bins, conditional_probs, acceptance_probs = _get_arrays(candidates)
    tokens[:] = depths[:] = conditional_probs[:] = acceptance_probs[:] = 0
    parents[:] = bins[:] = -1
    tokens[:, 0], acceptance_probs[:, 0] = requests.root_tokens.numpy(), 1
    slots, beam_width = requests.slots.numpy(), candidates.beam_width

    if match is not None:
        chain, depth = slice(1, candidates.match_len + 1), np.arange(1, candidates.match_len + 1)
        match_lengths, w = match[1].numpy()[:, None], weights.numpy()
        is_valid = (match_lengths != 0) & (depth <= requests.max_depth.numpy()[:, None])
        is_valid &= match[0].numpy() >= 0  # -1 pads a grammar's proposal.
        length = np.maximum(match_lengths + depth - 1, 1)  # Accepted ancestors extend the match.
        length[(match_lengths == TENTATIVE_MATCH_LENGTH) & (depth > 1)] = CERTAIN_MATCH_LENGTH
        length_bin = np.frexp(length * length)[1] - 1  # floor(2 * log2(length))
        bin_index = MATCH_BINS_OFFSET + np.minimum(length_bin, NUM_LENGTH_BINS - 1)
        tokens[:, chain], depths[:, chain] = match[0].numpy(), depth
        parents[:, chain] = np.where(is_valid, depth - 1, -1)
        bins[:, chain] = np.where(is_valid, bin_index, -1)
        logit = w[bin_index] + _compute_bias(w, slots[:, None], is_match=1)
        conditional_probs[:, chain] = is_valid * _compute_conditional_prob(logit)
        acceptance_probs[:, chain] = conditional_probs[:, chain].cumprod(1)

    beam_index = np.arange(beam_width)
    return Beam(
        columns=torch.from_numpy(np.tile(np.where(beam_index == 0, 0, -1), len(requests))),
        tokens=torch.from_numpy(tokens[:, 0].repeat(beam_width)),
        parent_indices=torch.from_numpy(slots.repeat(beam_width)),
        masks=torch.from_numpy(np.tile(1 << beam_index, len(requests))),
    )


def expand_draft_tree(
    draft_tokens: Tensor,
    draft_probs: Tensor,
    beam: Beam,
    draft_step: int,
    weights: Tensor,
    candidates: Candidates,
    requests: DecodeBatch,
) -> Beam:
    """Add [requests * beam_width, draft_topk] `draft_tokens` as the children of `beam`.

    Return the next beam: each request's `beam_width` children of highest acceptance probability.
    """
    tokens, parents, depths, bins, conditional_probs, acceptance_probs = _get_arrays(candidates)
    beam_width, draft_topk, depth = candidates.beam_width, candidates.draft_topk, draft_step + 1
    w, slots, num_requests = weights.numpy(), requests.slots.numpy(), len(requests)
    level = slice(candidates.get_first_column(draft_step), candidates.get_first_column(depth))
    rank, request_index = np.arange(draft_topk), np.arange(num_requests)[:, None]

    # The confidence is q, renormalised without the higher-ranked siblings.
    q = draft_probs.numpy().reshape(num_requests, beam_width, draft_topk)
    confidence = np.fmax(q / np.maximum(1 - q.cumsum(-1) + q, 1e-6), 0)
    confidence_bin = np.minimum(confidence * NUM_CONFIDENCE_BINS, NUM_CONFIDENCE_BINS - 1)
    rank_depth_bin = rank * NUM_DEPTH_BINS + min(draft_step, NUM_DEPTH_BINS - 1)
    bin_index = rank_depth_bin * NUM_CONFIDENCE_BINS + confidence_bin.astype(np.int64)
    bias = (rank == 0) * _compute_bias(w, slots[:, None, None], is_match=0)
    c = _compute_conditional_prob(w[bin_index] + bias)
    prob_given_parent = (c * (1 - c).cumprod(-1) / (1 - c)).reshape(num_requests, -1)

    parent = beam.columns.numpy().reshape(num_requests, beam_width).repeat(draft_topk, 1)
    is_valid = (parent >= 0) & (depth <= requests.max_depth.numpy()[:, None])
    token = draft_tokens.numpy().reshape(num_requests, -1)
    column = np.tile(np.arange(level.start, level.stop), (num_requests, 1))
    if depth <= candidates.match_len:
        # A parent on the n-gram chain also has the n-gram token in column `depth` as a child. A
        # draft token that equals it is merged into that column.
        is_match_sibling = is_valid & (parent == draft_step) & (bins[:, depth, None] >= 0)
        for request in np.flatnonzero(is_match_sibling.any(1)).tolist():
            siblings = is_match_sibling[request]
            is_match_token = siblings & (token[request] == tokens[request, depth])
            match_prob = _rescore_match_token(
                w, candidates, request, slots[request], depth, is_match_token[siblings]
            )
            child_probs = prob_given_parent[request]
            child_probs[siblings] = np.minimum(child_probs[siblings], 1 - match_prob)
            child_probs[is_match_token], column[request, is_match_token] = match_prob, depth
    acceptance_prob = is_valid * acceptance_probs[request_index, parent] * prob_given_parent

    tokens[:, level], depths[:, level] = token, depth
    parents[:, level] = np.where(is_valid, parent, -1)
    bins[:, level] = np.where(is_valid, bin_index.reshape(num_requests, -1), -1)
    conditional_probs[:, level] = c.reshape(num_requests, -1)
    acceptance_probs[:, level] = acceptance_prob * (column >= level.start)

    top = np.argsort(-acceptance_prob, axis=1, kind="stable")[:, :beam_width]
    parent_indices = request_index * beam_width + top // draft_topk
    self_bits = np.int64(1) << np.minimum(depth * beam_width + np.arange(beam_width), 63)
    return Beam(
        columns=torch.from_numpy(np.where(is_valid, column, -1)[request_index, top].ravel()),
        tokens=torch.from_numpy(token[request_index, top].ravel()),
        parent_indices=torch.from_numpy(parent_indices.ravel()),
        masks=torch.from_numpy((beam.masks.numpy()[parent_indices] | self_bits).ravel()),
    )


def update_calibration(
    node_columns: Tensor,
    query_start: Tensor,
    verify_output: VerifyOutput,
    candidates: Candidates,
    slots: Tensor,
    calibration: Calibration,
) -> None:
    """Take one diagonal Newton step of the logistic regression.

    A candidate is a sample, verified or not, if its parent was accepted and no higher-ranked
    sibling was emitted. `node_columns` is the candidate column of each node of the tree.

        gradient = sum(feature * (label - predicted))
        hessian  = sum(feature^2 * predicted * (1 - predicted))
        weight  += gradient / (hessian_diag + hessian)
    """
    tokens, parents, depths, bins, conditional_probs, _ = _get_arrays(candidates)
    request_index, parent_depth = np.arange(len(slots))[:, None], (depths - 1).clip(0)
    path_columns = node_columns.numpy()[query_start.numpy()[:, None] + verify_output.paths.numpy()]
    num_emitted = verify_output.packed_output.numpy()[:, NUM_EMITTED, None]
    is_sample = (bins >= 0) & (parent_depth < num_emitted)
    is_sample &= path_columns[request_index, parent_depth] == parents
    labels = tokens == verify_output.emitted_tokens.numpy()[request_index, parent_depth]

    drafted = slice(candidates.get_first_column(0), None)
    sibling_labels = labels[:, drafted].reshape(len(slots), -1, candidates.draft_topk)
    is_sample[:, drafted] &= (sibling_labels.cumsum(-1) == sibling_labels).reshape(len(slots), -1)

    request, column = is_sample.nonzero()
    bin_index, c = bins[request, column], conditional_probs[request, column]
    w, hessian_diag = calibration.weights.numpy(), calibration.hessian_diag.numpy()
    is_match = bin_index >= MATCH_BINS_OFFSET
    has_bias = is_match | (bin_index < NUM_DEPTH_BINS * NUM_CONFIDENCE_BINS)  # n-gram, or rank 0
    global_index, scale_index = GLOBAL_BIAS_OFFSET + is_match, REQUEST_BIAS_SCALE_OFFSET + is_match
    bias_index = REQUEST_BIAS_OFFSET + 2 * slots.numpy()[request] + is_match
    # Each sample updates four weights. `request_bias` is fitted as if its scale were 1.
    index = np.concatenate([bin_index, global_index, scale_index, bias_index])
    feature = np.concatenate([bin_index >= 0, has_bias, has_bias * w[bias_index], has_bias])
    unit_scale_prob = _compute_conditional_prob(w[bin_index] + w[global_index] + w[bias_index])
    predicted = np.concatenate([c, c, c, unit_scale_prob])
    error = np.concatenate([labels[request, column]] * 4) - predicted
    gradient = np.bincount(index, feature * error, len(w))
    hessian = hessian_diag + np.bincount(index, feature**2 * predicted * (1 - predicted), len(w))
    w[:] = (w + (gradient / hessian).clip(-1, 1)).clip(-8, 8)
    hessian_diag[:] = np.minimum(hessian, calibration.max_hessian_diag.numpy())


def _get_arrays(candidates: Candidates) -> tuple[np.ndarray, ...]:
    return tuple(tensor.numpy() for tensor in candidates.tensors)


def _compute_conditional_prob(logit: np.ndarray) -> np.ndarray:
    return MAX_CONDITIONAL_PROB / (1 + np.exp(-logit))


def _compute_bias(weights: np.ndarray, slots: np.ndarray, is_match: int) -> np.ndarray:
    """Return global_bias + request_bias_scale * request_bias."""
    request_bias = weights[REQUEST_BIAS_OFFSET + 2 * slots + is_match]
    scale = weights[REQUEST_BIAS_SCALE_OFFSET + is_match]
    return weights[GLOBAL_BIAS_OFFSET + is_match] + scale * request_bias


def _rescore_match_token(
    weights: np.ndarray,
    candidates: Candidates,
    request: int,
    slot: np.ndarray,
    depth: int,
    is_match_by_rank: np.ndarray,
) -> float:
    """Re-bin an n-gram token by its draft rank, and return its new conditional probability."""
    *_, bins, conditional_probs, acceptance_probs = _get_arrays(candidates)
    draft_rank = (
        RANK_FIRST if is_match_by_rank[0] else RANK_LOWER if is_match_by_rank.any() else RANK_ABSENT
    )
    bins[request, depth] += draft_rank * NUM_LENGTH_BINS
    logit = weights[bins[request, depth]] + _compute_bias(weights, slot, is_match=1)
    c = _compute_conditional_prob(logit)
    acceptance_probs[request, depth : candidates.match_len + 1] *= (
        c / conditional_probs[request, depth]
    )
    conditional_probs[request, depth] = c
    return float(c)
