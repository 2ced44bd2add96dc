"""Selects draft tokens in three launches: sort per request, rank across the batch, and pack.

A rank is the count of preceding candidates, which at these sizes is faster than a sort.
"""

from __future__ import annotations

import torch
import triton.language as tl
from torch import Tensor

from trtllm_dyndraft.core.policy import NUM_PROB_BINS, PROB_BINS_PER_OCTAVE
from trtllm_dyndraft.ops.candidates import MIN_ACCEPTANCE_PROB, Candidates, build_draft_tree
from trtllm_dyndraft.ops.decode_step import DecodeBatch
from trtllm_dyndraft.ops.metadata import DraftTree
from trtllm_dyndraft.ops.triton.draft_tree import BLOCK_NODES, count_preceding
from trtllm_dyndraft.ops.triton.launch import cdiv, jit_kernel, to_mask, wrap_constants

wrap_constants(globals())
BLOCK = tl.constexpr(256)


def select_draft_tokens(
    histogram: Tensor,
    candidates: Candidates,
    requests: DecodeBatch,
    num_tokens: int,
    max_nodes: int,
    per_request: bool,
) -> tuple[DraftTree, Tensor]:
    num_requests, probs = len(requests), candidates.acceptance_probs
    sorted_probs = probs.new_empty(num_requests, max_nodes)
    sorted_columns = probs.new_empty(num_requests, max_nodes, dtype=torch.int32)
    node_by_column = torch.empty_like(probs, dtype=torch.int32)
    node_fields = candidates.tokens.new_empty(8, num_tokens)
    query_start, query_len = candidates.tokens.new_empty(2, num_requests)
    _sort_candidates_kernel[num_requests, cdiv(candidates.num_columns, BLOCK_NODES.value)](
        probs, candidates.depths, candidates.num_columns, candidates.match_len, requests.max_depth,
        requests.max_draft_tokens, max_nodes, sorted_probs, sorted_columns, node_by_column,
        histogram, histogram[0].numel(),
    )  # fmt: skip
    _allocate_tokens_kernel[(num_requests,)](
        sorted_probs, max_nodes, requests.max_depth, num_tokens, int(per_request), query_len
    )
    _pack_tree_kernel[(num_requests,)](
        candidates.tokens, candidates.parents, candidates.depths, candidates.num_columns,
        sorted_columns, max_nodes, node_by_column, requests.slots, requests.num_past, query_len,
        query_start, node_fields, num_tokens, num_warps=2,
    )  # fmt: skip
    return build_draft_tree(node_fields, query_start, query_len, candidates, requests, max_nodes)


@jit_kernel()
def _sort_candidates_kernel(
    acceptance_probs, depths, num_columns, match_len, max_depth, max_draft_tokens, max_nodes,
    sorted_probs, sorted_columns, node_by_column, histogram, plane_size,
):  # fmt: skip
    request, column = tl.program_id(0), tl.program_id(1) * BLOCK_NODES + tl.arange(0, BLOCK_NODES)
    base, in_bounds = request * num_columns, column < num_columns
    prob = tl.load(acceptance_probs + base + column, in_bounds, other=-1)
    node = tl.zeros([BLOCK_NODES], tl.int32)
    for block_start in range(0, num_columns, BLOCK_NODES):
        other = block_start + tl.arange(0, BLOCK_NODES)
        other_probs = tl.load(acceptance_probs + base + other, other < num_columns, other=-1)
        node += count_preceding(prob, column, other_probs, other)
    is_eligible = (node <= tl.load(max_draft_tokens + request)) & to_mask(
        tl.load(max_depth + request) >= 0
    )
    prob = tl.where(is_eligible & (prob >= MIN_ACCEPTANCE_PROB), prob, 0)
    kept = in_bounds & (node < max_nodes)
    tl.store(sorted_probs + request * max_nodes + node, prob, kept)
    tl.store(sorted_columns + request * max_nodes + node, column, kept)
    tl.store(node_by_column + base + column, node, in_bounds)

    prob_bin = -PROB_BINS_PER_OCTAVE * tl.log2(tl.maximum(prob, MIN_ACCEPTANCE_PROB))
    in_histogram = kept & (column > 0) & (prob_bin < NUM_PROB_BINS)
    uses_depth = (column > match_len) | to_mask(num_columns == match_len + 1)
    offset = tl.load(depths + base + column, in_histogram & uses_depth, other=0) * NUM_PROB_BINS
    offset += prob_bin.to(tl.int32)
    tl.atomic_add(histogram + offset, 1.0, in_histogram, sem="relaxed")
    tl.atomic_add(histogram + plane_size + offset, prob, in_histogram, sem="relaxed")


@jit_kernel()
def _allocate_tokens_kernel(sorted_probs, max_nodes, max_depth, num_tokens, per_request, query_len):
    request, num_requests, node = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK_NODES)
    index = request * max_nodes + node
    prob = tl.load(sorted_probs + index, node < max_nodes, other=0)
    batch_rank = tl.zeros([BLOCK_NODES], tl.int32)
    if per_request != 0:
        for block_start in range(0, num_requests * max_nodes, BLOCK):
            other = block_start + tl.arange(0, BLOCK)
            other_probs = tl.load(sorted_probs + other, other < num_requests * max_nodes, other=0)
            batch_rank += count_preceding(prob, index, other_probs, other)
    else:
        num_active = 0
        for block_start in range(0, num_requests, BLOCK):
            other = block_start + tl.arange(0, BLOCK)
            is_active = tl.load(max_depth + other, other < num_requests, other=-1) >= 0
            num_active += tl.sum(is_active.to(tl.int32))
        batch_rank = (node + 1) * num_active - 1
    tl.store(
        query_len + request,
        tl.sum(((prob > 0) & (batch_rank < num_tokens)).to(tl.int32)),
    )


@jit_kernel()
def _pack_tree_kernel(
    tokens, parents, depths, num_columns, sorted_columns, max_nodes, node_by_column,
    slots, num_past, query_len, query_start, node_fields, num_tokens,
):  # fmt: skip
    request, num_requests, node = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK_NODES)
    start, num_selected = 0, 0
    for block_start in range(0, num_requests, BLOCK):
        other = block_start + tl.arange(0, BLOCK)
        lengths = tl.load(query_len + other, other < num_requests, other=0).to(tl.int32)
        start += tl.sum(tl.where(other < request, lengths, 0))
        num_selected += tl.sum(lengths)
    tl.store(query_start + request, start)

    in_bounds, base = node < tl.load(query_len + request), request * num_columns
    column = tl.load(sorted_columns + request * max_nodes + node, in_bounds, other=0)
    depth, num_cached = tl.load(depths + base + column), tl.load(num_past + request)
    parent_column = tl.load(parents + base + column)
    parent = tl.load(node_by_column + base + parent_column, parent_column >= 0, other=-1)
    one = tl.full([BLOCK_NODES], 1, tl.int64)
    mask, ancestor = one << node.to(tl.int64), parent
    while tl.max(ancestor) >= 0:
        mask |= tl.where(ancestor >= 0, one << tl.maximum(ancestor, 0).to(tl.int64), 0)
        ancestor = tl.where(ancestor >= 0, tl.gather(parent, tl.maximum(ancestor, 0), 0), -1)

    destination = node_fields + start + node
    tl.store(destination, tl.load(tokens + base + column), in_bounds)
    tl.store(destination + num_tokens, parent, in_bounds)
    tl.store(destination + 2 * num_tokens, depth, in_bounds)
    tl.store(destination + 3 * num_tokens, tl.load(slots + request), in_bounds)
    tl.store(destination + 4 * num_tokens, num_cached + depth, in_bounds)
    tl.store(destination + 5 * num_tokens, num_cached + node, in_bounds)
    tl.store(destination + 6 * num_tokens, column, in_bounds)
    tl.store(destination + 7 * num_tokens, mask, in_bounds)

    field = tl.arange(0, 8)[:, None]
    for block_start in range(
        num_selected + request * BLOCK_NODES, num_tokens, num_requests * BLOCK_NODES
    ):
        padding = block_start + node[None, :]
        padding_value = tl.where(field == 5, -1, 0)  # Field 5 is `cache_index`.
        tl.store(node_fields + field * num_tokens + padding, padding_value, padding < num_tokens)
