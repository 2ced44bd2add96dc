"""Builds each request's candidate tree, and trains the calibration model of `ops.candidates`.

`c` is the conditional acceptance probability, and `q` the drafter's probability.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from trtllm_dyndraft.config.speculative import MAX_TREE_NODES
from trtllm_dyndraft.core.shapes import MAX_BEAM_WIDTH, MAX_DRAFT_TOPK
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
from trtllm_dyndraft.ops.decode_step import (
    NUM_EMITTED,
    NUM_OUTPUT_COUNTERS,
    DecodeBatch,
    VerifyOutput,
)
from trtllm_dyndraft.ops.triton.launch import (
    cdiv,
    get_pdl_options,
    jit_kernel,
    next_power_of_2,
    pdl_wait,
    to_mask,
    wrap_constants,
)

BLOCK_NODES = tl.constexpr(MAX_TREE_NODES)
BLOCK_COLUMNS = tl.constexpr(next_power_of_2(MAX_TREE_NODES * (1 + MAX_DRAFT_TOPK)))
wrap_constants(globals())


def init_draft_tree(
    weights: Tensor,
    candidates: Candidates,
    requests: DecodeBatch,
    match: tuple[Tensor, Tensor] | None,
) -> Beam:
    beam = Beam.empty(requests.slots, candidates.beam_width)
    _init_draft_tree_kernel[(len(requests),)](
        weights, *_get_candidate_args(candidates), requests.slots, requests.root_tokens,
        requests.max_depth, *(match or (requests.slots, requests.slots)), *beam,
        candidates.beam_width,
    )  # fmt: skip
    return beam


def expand_draft_tree(
    draft_tokens: Tensor,
    draft_probs: Tensor,
    beam: Beam,
    draft_step: int,
    weights: Tensor,
    candidates: Candidates,
    requests: DecodeBatch,
) -> Beam:
    next_beam = Beam.empty(requests.slots, candidates.beam_width)
    _expand_draft_tree_kernel[(len(requests),)](
        draft_tokens, draft_probs, beam.columns, beam.masks, draft_step, weights,
        *_get_candidate_args(candidates), requests.slots, requests.max_depth,
        *next_beam, candidates.beam_width, candidates.draft_topk, num_warps=1,
        **get_pdl_options(draft_tokens.device),
    )  # fmt: skip
    return next_beam


def update_calibration(
    node_columns: Tensor,
    query_start: Tensor,
    verify_output: VerifyOutput,
    candidates: Candidates,
    slots: Tensor,
    calibration: Calibration,
) -> None:
    num_weights, block_size = len(calibration.weights), 1024
    _accumulate_gradients_kernel[(len(slots),)](
        node_columns, query_start, verify_output.packed_output, verify_output.paths,
        verify_output.paths.shape[1], *_get_candidate_args(candidates), candidates.draft_topk,
        slots, calibration.weights, calibration.accumulators, num_weights,
    )  # fmt: skip
    _newton_step_kernel[(cdiv(num_weights, block_size),)](
        calibration.weights, calibration.hessian_diag, calibration.max_hessian_diag,
        calibration.accumulators, num_weights, block_size,
    )  # fmt: skip


def _get_candidate_args(candidates: Candidates) -> tuple[Tensor | int, ...]:
    return *candidates.tensors, candidates.num_columns, candidates.match_len


@triton.jit
def _compute_conditional_prob(logit):
    return MAX_CONDITIONAL_PROB * tl.sigmoid(logit)


@triton.jit
def _compute_bias(weights, slot, is_match):
    scale = tl.load(weights + REQUEST_BIAS_SCALE_OFFSET + is_match)
    request_bias = tl.load(weights + REQUEST_BIAS_OFFSET + 2 * slot + is_match)
    return tl.load(weights + GLOBAL_BIAS_OFFSET + is_match) + scale * request_bias


@jit_kernel()
def _init_draft_tree_kernel(
    weights, tokens, parents, depths, bins, conditional_probs, acceptance_probs, num_columns,
    match_len, slots, root_tokens, max_depth, match_tokens, match_lengths, beam_columns,
    beam_tokens, beam_parent_indices, beam_masks, beam_width,
):  # fmt: skip
    request, column = tl.program_id(0), tl.arange(0, BLOCK_COLUMNS)
    slot, root_token = tl.load(slots + request), tl.load(root_tokens + request)
    in_chain = (column >= 1) & (column <= match_len)
    match_length = tl.load(match_lengths + request)
    is_valid = in_chain & to_mask(match_length != 0) & (column <= tl.load(max_depth + request))
    token = tl.load(match_tokens + request * match_len + column - 1, in_chain, other=0)
    is_valid &= token >= 0
    length = tl.maximum(match_length + column - 1, 1)
    is_certain = to_mask(match_length == TENTATIVE_MATCH_LENGTH) & (column > 1)
    length = tl.where(is_certain, CERTAIN_MATCH_LENGTH, length).to(tl.float32)
    # The float32 exponent of length^2 is floor(2 * log2(length)).
    length_bin = ((length * length).to(tl.int32, bitcast=True) >> 23) - 127
    bin_index = MATCH_BINS_OFFSET + tl.minimum(length_bin, NUM_LENGTH_BINS - 1)
    c = _compute_conditional_prob(tl.load(weights + bin_index) + _compute_bias(weights, slot, 1))
    c = tl.where(is_valid, c, 0)

    offset, in_bounds = request * num_columns + column, column < num_columns
    tl.store(tokens + offset, tl.where(column == 0, root_token, token), in_bounds)
    tl.store(parents + offset, tl.where(is_valid, column - 1, -1), in_bounds)
    tl.store(depths + offset, tl.where(in_chain, column, 0), in_bounds)
    tl.store(bins + offset, tl.where(is_valid, bin_index, -1), in_bounds)
    tl.store(conditional_probs + offset, c, in_bounds)
    tl.store(
        acceptance_probs + offset,
        tl.cumprod(tl.where(column == 0, 1, c), 0),
        in_bounds,
    )

    beam_index = tl.arange(0, MAX_BEAM_WIDTH)
    beam_row = request * beam_width + beam_index
    tl.store(beam_columns + beam_row, tl.where(beam_index == 0, 0, -1), beam_index < beam_width)
    tl.store(beam_tokens + beam_row, root_token, beam_index < beam_width)
    tl.store(beam_parent_indices + beam_row, slot, beam_index < beam_width)
    tl.store(beam_masks + beam_row, 1 << beam_index, beam_index < beam_width)


@jit_kernel()
def _expand_draft_tree_kernel(
    draft_tokens, draft_probs, parent_columns, parent_masks, draft_step, weights, tokens, parents,
    depths, bins, conditional_probs, acceptance_probs, num_columns, match_len, slots, max_depth,
    beam_columns, beam_tokens, beam_parent_indices, beam_masks, beam_width, draft_topk,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    request, depth = tl.program_id(0), draft_step + 1
    zeros = tl.zeros([MAX_BEAM_WIDTH, MAX_DRAFT_TOPK], tl.int32)
    rank = tl.arange(0, MAX_DRAFT_TOPK)[None, :] + zeros
    beam_index = tl.arange(0, MAX_BEAM_WIDTH)[:, None] + zeros
    in_bounds = (beam_index < beam_width) & (rank < draft_topk)
    beam_row, base = request * beam_width + beam_index, request * num_columns
    pdl_wait(USE_PDL)
    slot = tl.load(slots + request)
    token = tl.load(draft_tokens + beam_row * draft_topk + rank, in_bounds, other=0)
    q = tl.load(draft_probs + beam_row * draft_topk + rank, in_bounds, other=0)
    parent = tl.load(parent_columns + beam_row, in_bounds, other=-1)
    is_valid = (parent >= 0) & to_mask(depth <= tl.load(max_depth + request))

    confidence_bin = q / tl.maximum(1 - tl.cumsum(q, 1) + q, 1e-6) * NUM_CONFIDENCE_BINS
    confidence_bin = tl.where(
        confidence_bin > 0, tl.minimum(confidence_bin, NUM_CONFIDENCE_BINS - 1), 0
    ).to(tl.int32)
    bin_index = (
        rank * NUM_DEPTH_BINS + tl.minimum(draft_step, NUM_DEPTH_BINS - 1)
    ) * NUM_CONFIDENCE_BINS + confidence_bin
    c = _compute_conditional_prob(
        tl.load(weights + bin_index) + tl.where(rank == 0, _compute_bias(weights, slot, 0), 0)
    )
    child_prob = c * tl.cumprod(1 - c, 1) / (1 - c)
    new_column = 1 + match_len + (draft_step * beam_width + beam_index) * draft_topk + rank
    column, parent_prob = new_column, tl.load(acceptance_probs + base + parent, is_valid, other=0)

    # A parent on the n-gram chain also has the n-gram token in column `depth` as a child. A draft
    # token that equals it is merged into that column.
    match_bin = tl.load(bins + base + depth, depth <= match_len, other=-1)
    is_match_sibling = is_valid & (parent == draft_step) & to_mask(match_bin >= 0)
    if tl.max(is_match_sibling.to(tl.int32)) > 0:
        is_match_token = is_match_sibling & (token == tl.load(tokens + base + depth))
        match_rank = tl.min(tl.where(is_match_token, rank, MAX_DRAFT_TOPK))
        draft_rank = tl.where(
            match_rank == 0,
            RANK_FIRST,
            tl.where(match_rank < MAX_DRAFT_TOPK, RANK_LOWER, RANK_ABSENT),
        )
        match_bin += draft_rank * NUM_LENGTH_BINS
        match_prob = _compute_conditional_prob(
            tl.load(weights + match_bin) + _compute_bias(weights, slot, 1)
        )
        chain_column = tl.arange(0, BLOCK_NODES)
        is_in_subtree = (chain_column >= depth) & (chain_column <= match_len)
        rescaled = tl.load(acceptance_probs + base + chain_column, is_in_subtree) * (
            match_prob / tl.load(conditional_probs + base + depth)
        )
        tl.debug_barrier()
        tl.store(acceptance_probs + base + chain_column, rescaled, is_in_subtree)
        tl.store(bins + base + depth, match_bin)
        tl.store(conditional_probs + base + depth, match_prob)
        child_prob = tl.where(
            is_match_token,
            match_prob,
            tl.where(is_match_sibling, tl.minimum(child_prob, 1 - match_prob), child_prob),
        )
        column = tl.where(is_match_token, depth, column)
    prob = parent_prob * child_prob

    tl.store(tokens + base + new_column, token, in_bounds)
    tl.store(depths + base + new_column, depth, in_bounds)
    tl.store(parents + base + new_column, tl.where(is_valid, parent, -1), in_bounds)
    tl.store(bins + base + new_column, tl.where(is_valid, bin_index, -1), in_bounds)
    tl.store(conditional_probs + base + new_column, c, in_bounds)
    tl.store(
        acceptance_probs + base + new_column,
        tl.where(column == new_column, prob, 0),
        in_bounds,
    )

    flat_probs = tl.reshape(tl.where(in_bounds, prob, -1), [MAX_BEAM_WIDTH * MAX_DRAFT_TOPK])
    index = tl.arange(0, MAX_BEAM_WIDTH * MAX_DRAFT_TOPK)
    beam_rank = tl.reshape(
        count_preceding(flat_probs, index, flat_probs, index), [MAX_BEAM_WIDTH, MAX_DRAFT_TOPK]
    )
    is_selected = in_bounds & (beam_rank < beam_width)
    next_beam_row = request * beam_width + beam_rank
    self_bit = tl.full([1, 1], 1, tl.int64) << tl.minimum(depth * beam_width + beam_rank, 63).to(
        tl.int64
    )
    tl.store(beam_columns + next_beam_row, tl.where(is_valid, column, -1), is_selected)
    tl.store(beam_tokens + next_beam_row, token, is_selected)
    tl.store(beam_parent_indices + next_beam_row, beam_row, is_selected)
    tl.store(
        beam_masks + next_beam_row,
        tl.load(parent_masks + beam_row, in_bounds) | self_bit,
        is_selected,
    )


@triton.jit
def count_preceding(values, indices, others, other_indices):
    """Return, for each value, how many `others` precede it in a stable descending sort."""
    ties = (others[None, :] == values[:, None]) & (other_indices[None, :] < indices[:, None])
    return tl.sum(((others[None, :] > values[:, None]) | ties).to(tl.int32), 1)


@jit_kernel()
def _accumulate_gradients_kernel(
    node_columns, query_start, packed_output, paths, path_len,
    tokens, parents, depths, bins, conditional_probs, acceptance_probs, num_columns, match_len,
    draft_topk, slots, weights, accumulators, num_weights,
):  # fmt: skip
    request, column = tl.program_id(0), tl.arange(0, BLOCK_COLUMNS)
    offset = request * num_columns + column
    output_row = packed_output + request * (NUM_OUTPUT_COUNTERS + path_len)
    bin_index = tl.load(bins + offset, column < num_columns, other=-1)
    parent_depth = tl.load(depths + offset, bin_index >= 0, other=1) - 1
    is_sample = (bin_index >= 0) & (parent_depth < tl.load(output_row + NUM_EMITTED))
    node = tl.load(query_start + request) + tl.load(
        paths + request * path_len + parent_depth, is_sample
    )
    is_sample &= tl.load(node_columns + node, is_sample) == tl.load(parents + offset, is_sample)
    emitted_token = tl.load(output_row + NUM_OUTPUT_COUNTERS + parent_depth, is_sample)
    rank = tl.where(column > match_len, (column - 1 - match_len) % draft_topk, 0)
    for distance in tl.static_range(1, MAX_DRAFT_TOPK):
        has_sibling = is_sample & (rank >= distance)
        is_sample &= ~has_sibling | (
            tl.load(tokens + offset - distance, has_sibling) != emitted_token
        )

    c = tl.load(conditional_probs + offset, is_sample, other=0)
    label = tl.load(tokens + offset, is_sample) == emitted_token
    is_match = (bin_index >= MATCH_BINS_OFFSET).to(tl.int32)
    bias_index = REQUEST_BIAS_OFFSET + 2 * tl.load(slots + request) + is_match
    has_bias = is_sample & (rank == 0)
    request_bias = tl.load(weights + bias_index)
    global_bias = tl.load(weights + GLOBAL_BIAS_OFFSET + is_match)
    unit_scale_prob = _compute_conditional_prob(
        tl.load(weights + bin_index, is_sample, other=0) + global_bias + request_bias
    )
    _add_sample(accumulators + bin_index, num_weights, 1.0, label, c, is_sample)
    _add_sample(
        accumulators + GLOBAL_BIAS_OFFSET + is_match, num_weights, 1.0, label, c, has_bias,
    )  # fmt: skip
    _add_sample(
        accumulators + REQUEST_BIAS_SCALE_OFFSET + is_match, num_weights, request_bias, label, c,
        has_bias,
    )  # fmt: skip
    _add_sample(accumulators + bias_index, num_weights, 1.0, label, unit_scale_prob, has_bias)


@triton.jit
def _add_sample(accumulators, num_weights, feature, label, predicted, mask):
    hessian = feature * feature * predicted * (1 - predicted)
    tl.atomic_add(accumulators, feature * (label.to(tl.float32) - predicted), mask, sem="relaxed")
    tl.atomic_add(accumulators + num_weights, hessian, mask, sem="relaxed")


@jit_kernel()
def _newton_step_kernel(
    weights, hessian_diag, max_hessian_diag, accumulators, num_weights, BLOCK: tl.constexpr
):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    in_bounds = index < num_weights
    hessian = tl.load(hessian_diag + index, in_bounds, other=1)
    hessian += tl.load(accumulators + num_weights + index, in_bounds, other=0)
    step = tl.clamp(tl.load(accumulators + index, in_bounds, other=0) / hessian, -1.0, 1.0)
    tl.store(
        weights + index, tl.clamp(tl.load(weights + index, in_bounds) + step, -8.0, 8.0), in_bounds
    )
    tl.store(
        hessian_diag + index,
        tl.minimum(hessian, tl.load(max_hessian_diag + index, in_bounds)),
        in_bounds,
    )
    tl.store(accumulators + index, 0.0, in_bounds)
    tl.store(accumulators + num_weights + index, 0.0, in_bounds)
