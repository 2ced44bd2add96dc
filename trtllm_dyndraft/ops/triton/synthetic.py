"""Synthetic acceptance at configured rates, for benchmarks on random weights."""

from __future__ import annotations

import torch
import triton.language as tl
from torch import Tensor

from trtllm_dyndraft.ops.metadata import DraftTree
from trtllm_dyndraft.ops.triton.draft_tree import BLOCK_COLUMNS, MAX_DRAFT_TOPK
from trtllm_dyndraft.ops.triton.launch import jit_kernel, next_power_of_2
from trtllm_dyndraft.ops.triton.verify import get_node_block_size


def sample_synthetic_tokens(
    samples: Tensor,
    tree: DraftTree,
    tokens: Tensor,
    parents: Tensor,
    rank_cdf: Tensor,
    uniforms: Tensor,
    vocab_size: int,
) -> Tensor:
    group, output, num_columns = tree.group, torch.clone(samples), tokens.shape[1]
    _sample_synthetic_tokens_kernel[(len(tokens),)](
        output, tree.depths, group.slots, group.query_start, group.query_len, group.num_past,
        tokens, parents, num_columns, rank_cdf, rank_cdf.stride(0), uniforms, uniforms.stride(0),
        vocab_size, get_node_block_size(tree),
        next_power_of_2(max(num_columns, BLOCK_COLUMNS.value)), num_warps=1,
    )  # fmt: skip
    return output


@jit_kernel()
def _sample_synthetic_tokens_kernel(
    samples, depths, slots, query_start, query_len, num_past,
    tokens, parents, num_columns, rank_cdf, cdf_stride, uniforms, uniform_stride,
    vocab_size, BLOCK_NODES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    request, node, rank = tl.program_id(0), tl.arange(0, BLOCK_NODES), tl.arange(0, MAX_DRAFT_TOPK)
    slot, start = tl.load(slots + request), tl.load(query_start + request)
    in_bounds, columns = node < tl.load(query_len + request), tl.arange(0, BLOCK)
    sample = tl.load(samples + start + node, in_bounds, other=0)
    node_depth = tl.load(depths + start + node, in_bounds, other=-1)
    parent = tl.load(parents + request * num_columns + columns, columns < num_columns, other=-1)
    request_uniforms = uniforms + slot * uniform_stride + tl.load(num_past + request)

    synthetic_tokens, depth = tl.zeros([BLOCK_NODES], tl.int64), 0
    column = tl.where(tl.max(node_depth) >= 0, 0, -1)
    while column >= 0:
        first_child = tl.min(tl.where(parent == column, columns, BLOCK))
        num_children = tl.sum((parent == column).to(tl.int32))
        child_tokens = tl.load(
            tokens + request * num_columns + first_child + rank, rank < num_children, -1
        )
        cdf = tl.load(rank_cdf + slot * cdf_stride + depth * MAX_DRAFT_TOPK + rank)
        accepted_rank = tl.sum((cdf <= tl.load(request_uniforms + depth)).to(tl.int32))
        token = tl.sum(tl.where(rank == accepted_rank, child_tokens, 0))
        column = first_child + accepted_rank
        if accepted_rank >= num_children:
            token, column = tl.maximum(tl.sum(tl.where(node == 0, sample, 0)), 0), -1
            while tl.max((child_tokens == token).to(tl.int32)) > 0:
                token = (token + 1) % vocab_size
        synthetic_tokens = tl.where(node_depth == depth, token, synthetic_tokens)
        depth += 1
    tl.store(samples + start + node, tl.where(sample >= 0, synthetic_tokens, -1), in_bounds)
