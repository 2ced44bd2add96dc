"""The first and last ops of a decode step: read the request state, and verify the draft tree."""

from __future__ import annotations

import triton.language as tl
from torch import Tensor

from trtllm_dyndraft.config import speculative
from trtllm_dyndraft.ops.decode_step import (
    FIRST_DRAFT_POSITION,
    LAST_POSITION,
    MAX_DRAFT_TOKENS,
    MAX_VERIFIED_DEPTH,
    NUM_CACHED,
    NUM_DRAFTED,
    NUM_EMITTED,
    NUM_OUTPUT_COUNTERS,
    NUM_STATE_COLUMNS,
    DecodeBatch,
    VerifyOutput,
)
from trtllm_dyndraft.ops.metadata import DraftTree
from trtllm_dyndraft.ops.triton.launch import cdiv, jit_kernel, next_power_of_2, wrap_constants

wrap_constants(globals())


def get_node_block_size(tree: DraftTree) -> int:
    """Return one block size for every tree and typical chain, so that a kernel compiles once."""
    return next_power_of_2(max(tree.group.max_query_len, speculative.MAX_TREE_NODES))


def gather_requests(slots: Tensor, request_state: Tensor, token_table: Tensor) -> DecodeBatch:
    fields, block_size = slots.new_empty(4, len(slots)), 128
    _gather_requests_kernel[(cdiv(len(slots), block_size),)](
        slots, len(slots), request_state, token_table, token_table.stride(0), fields, block_size
    )
    return DecodeBatch(slots, *fields)


def verify_tree(
    samples: Tensor,
    num_usable: Tensor,
    tree: DraftTree,
    requests: DecodeBatch,
    request_state: Tensor,
    token_table: Tensor,
) -> VerifyOutput:
    output = VerifyOutput.allocate(tree.tokens, len(requests), tree.max_depth)
    _verify_tree_kernel[(len(requests),)](
        samples, num_usable, tree.tokens, tree.parents, tree.depths, tree.group.slots,
        tree.group.query_start, tree.group.query_len, tree.group.num_past, requests.max_depth,
        request_state, token_table, token_table.stride(0), output.packed_output, output.paths,
        tree.max_depth + 1, output.last_accepted_nodes, output.next_tokens,
        output.accepted_cache_index, get_node_block_size(tree), num_warps=1,
    )  # fmt: skip
    return output


@jit_kernel()
def _gather_requests_kernel(
    slots, num_requests, request_state, token_table, table_stride, fields, BLOCK: tl.constexpr
):
    request = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), num_requests - 1)
    slot = tl.load(slots + request)
    state = request_state + slot * NUM_STATE_COLUMNS
    num_cached, max_draft_tokens = tl.load(state + NUM_CACHED), tl.load(state + MAX_DRAFT_TOKENS)
    max_depth = tl.where(num_cached >= tl.load(state + FIRST_DRAFT_POSITION), max_draft_tokens, 0)
    tl.store(fields + request, num_cached)
    tl.store(
        fields + num_requests + request, tl.load(token_table + slot * table_stride + num_cached)
    )
    tl.store(
        fields + 2 * num_requests + request,
        tl.minimum(max_depth, tl.load(state + LAST_POSITION) - num_cached - 1),
    )
    tl.store(fields + 3 * num_requests + request, max_draft_tokens)


@jit_kernel()
def _verify_tree_kernel(
    samples, num_usable, tokens, parents, depths,
    slots, query_start, query_len, num_past, max_depth,
    request_state, token_table, table_stride, packed_output, paths,
    path_len, last_accepted_nodes, next_tokens, accepted_cache_index, BLOCK_NODES: tl.constexpr,
):  # fmt: skip
    request, node = tl.program_id(0), tl.arange(0, BLOCK_NODES)
    slot, num_cached = tl.load(slots + request), tl.load(num_past + request)
    start, length = tl.load(query_start + request), tl.load(query_len + request)
    in_bounds = node < length
    sample = tl.load(samples + start + node, in_bounds, other=0)
    depth = tl.load(depths + start + node, in_bounds, other=0)
    parent = tl.load(parents + start + node, in_bounds, other=-1)
    is_usable_child = (parent >= 0) & (node < tl.load(num_usable + request))
    parent_sample = tl.load(samples + start + parent, is_usable_child, other=-1)
    is_match = is_usable_child & (
        tl.load(tokens + start + node, in_bounds, other=0) == parent_sample
    )

    on_path, last_node, next_node = node < 0, -1, tl.where(length > 0, 0, -1)
    while next_node >= 0:
        last_node = next_node
        on_path |= node == last_node
        next_node = tl.max(tl.where(is_match & (parent == last_node), node, -1))

    num_emitted = tl.sum(on_path.to(tl.int64))
    output_row = packed_output + request * (NUM_OUTPUT_COUNTERS + path_len)
    tl.store(output_row + NUM_EMITTED, num_emitted)
    tl.store(output_row + NUM_DRAFTED, tl.where(tl.load(max_depth + request) > 0, length - 1, -1))
    tl.store(output_row + MAX_VERIFIED_DEPTH, tl.max(depth))
    tl.store(output_row + NUM_OUTPUT_COUNTERS + depth, sample, on_path)
    tl.store(paths + request * path_len + depth, node, on_path)
    tl.store(last_accepted_nodes + request, start + last_node, length > 0)
    tl.store(next_tokens + start + node, tl.maximum(sample, 0), on_path)
    tl.store(accepted_cache_index + start + node, num_cached + depth, on_path)
    tl.store(
        token_table + slot * table_stride + num_cached + depth + 1, tl.maximum(sample, 0), on_path
    )
    tl.store(
        request_state + slot * NUM_STATE_COLUMNS + NUM_CACHED, num_cached + num_emitted, length > 0
    )
