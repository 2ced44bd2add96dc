"""Rejection sampling of draft chains. `reference.rejection` gives the formulas.

Every node is first sampled from p, which is final for greedy requests and for the end of a chain.
Three kernels then compute the ratios p / q, sample the residuals by chunk, and accept tokens.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from trtllm_dyndraft.ops.metadata import DraftTree
from trtllm_dyndraft.ops.sampling_state import (
    ACCEPTANCE_STREAM,
    TARGET_STREAM,
    NoiseConfig,
    SamplingState,
)
from trtllm_dyndraft.ops.triton import sampling
from trtllm_dyndraft.ops.triton.launch import INF, next_power_of_2, to_mask, wrap_constants
from trtllm_dyndraft.ops.triton.logits_processors import (
    Node,
    load_draft_scores,
    load_node,
    load_root_node,
    map_to_target_ids,
)
from trtllm_dyndraft.ops.triton.noise import derive_seed, sample_gumbel, sample_uniform
from trtllm_dyndraft.ops.triton.sampling import (
    NUM_SOFTMAX_STATS,
    ROW_SUM,
    load_truncated_scores,
    reduce_argmax,
)

wrap_constants(globals())

# For an edge from a node to its child x: p(x) / q(x), and q's maximum score and softmax sum.
RATIO, DRAFT_MAX, DRAFT_SUM, NUM_EDGE_FIELDS = map(tl.constexpr, range(4))
# For a chunk of a residual: the noisy score and token of its argmax, and its mass.
SCORE, TOKEN, RESIDUAL_MASS, NUM_RESIDUAL_FIELDS = map(tl.constexpr, range(4))
TINY = tl.constexpr(torch.finfo(torch.float32).tiny)

_CHAIN_ARGS = ["slots", "query_start", "query_len", "positions", "tokens", "parents", "max_depth"]


def rejection_sample(
    logits: Tensor,
    tree: DraftTree,
    draft_logits: Sequence[Tensor],
    token_ids: Tensor | None,
    block_verification: bool,
    state: SamplingState,
    noise: NoiseConfig,
) -> tuple[Tensor, Tensor]:
    (num_nodes, vocab_size), group = logits.shape, tree.group
    softmax_stats = logits.new_empty(num_nodes, NUM_SOFTMAX_STATS.value, dtype=torch.float32)
    samples = sampling.sample_nodes(logits, tree, state, noise, range(num_nodes), softmax_stats)

    draft_rows = torch.stack(list(draft_logits), dim=1)
    num_requests, max_depth, draft_vocab_size = draft_rows.shape
    draft_columns = None
    if token_ids is not None:
        draft_columns = token_ids.new_full((vocab_size,), draft_vocab_size).index_copy_(
            0, token_ids, torch.arange(draft_vocab_size, device=logits.device)
        )

    chunk_size, num_chunks = sampling.split_vocabulary(vocab_size, sampling.MAX_CHUNK_SIZE)
    edges = softmax_stats.new_empty(num_requests, max_depth, NUM_EDGE_FIELDS.value)
    shape = (num_requests, max_depth, NUM_RESIDUAL_FIELDS.value, num_chunks)
    residuals = softmax_stats.new_empty(shape, dtype=sampling.get_score_dtype(noise))
    num_usable = samples.new_empty(num_requests)
    indices = (group.slots, group.query_start, group.query_len, tree.positions, tree.tokens)
    chains = (*(tensor.contiguous() for tensor in (*indices, tree.parents)), max_depth, state)
    inputs = (*chains, logits, logits.stride(0), softmax_stats, draft_rows, draft_columns, edges)

    block_size, _ = sampling.split_vocabulary(draft_vocab_size, sampling.MAX_CHUNK_SIZE)
    _compute_ratios_kernel[num_requests, max_depth](
        *inputs, token_ids, vocab_size, draft_vocab_size, block_size, num_warps=8
    )
    _sample_residual_chunks_kernel[num_requests, max_depth, num_chunks](
        *inputs, residuals, vocab_size, draft_vocab_size, chunk_size, num_chunks,
        block_verification, *noise, num_warps=8,
    )  # fmt: skip
    _accept_tokens_kernel[(num_requests,)](
        *chains, edges, residuals, samples, num_usable, num_chunks,
        next_power_of_2(num_chunks), block_verification, noise.per_step, num_warps=1,
    )  # fmt: skip
    return samples, num_usable


@triton.jit
def _load_edge(
    slots, query_start, query_len, positions, tokens, parents, max_depth, state: SamplingState,
    logits, stride, softmax_stats, draft_rows,
    DRAFT_VOCAB_SIZE: tl.constexpr,
):  # fmt: skip
    """Return the target and draft nodes, p's statistics, the edge index, and `is_active`."""
    request, depth = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    slot, start = tl.load(slots + request), tl.load(query_start + request)
    has_child = depth + 1 < tl.load(query_len + request)
    index, edge = start + depth, request * max_depth + depth
    position = tl.load(positions + index, has_child, 0)
    target = load_node(
        logits + index * stride, slot, position, tokens + start, parents + start, depth, state
    )
    drafter = load_root_node(draft_rows + edge * DRAFT_VOCAB_SIZE, slot, position, state)
    row_stats = softmax_stats + index * NUM_SOFTMAX_STATS
    return target, drafter, row_stats, edge, has_child & target.is_sampled


@triton.jit
def _compute_probs(
    token_ids, target: Node, row_stats, drafter: Node, draft_max, draft_sum, draft_columns,
    state: SamplingState,
    VOCAB_SIZE: tl.constexpr, DRAFT_VOCAB_SIZE: tl.constexpr,
):  # fmt: skip
    """Return p and q at the target's `token_ids`."""
    p = tl.exp(load_truncated_scores(token_ids, row_stats, target, state, VOCAB_SIZE)) / tl.load(
        row_stats + ROW_SUM
    )
    column = token_ids
    if draft_columns is not None:
        column = tl.load(draft_columns + token_ids, token_ids < VOCAB_SIZE, DRAFT_VOCAB_SIZE)
    scores = load_draft_scores(
        column, token_ids, column < DRAFT_VOCAB_SIZE, drafter, state, VOCAB_SIZE
    )
    return p, tl.exp(scores - draft_max) / draft_sum


@triton.jit(do_not_specialize=_CHAIN_ARGS)
def _compute_ratios_kernel(
    slots, query_start, query_len, positions, tokens, parents, max_depth, state: SamplingState,
    logits, stride, softmax_stats, draft_rows, draft_columns, edges, token_ids,
    VOCAB_SIZE: tl.constexpr, DRAFT_VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    target, drafter, row_stats, edge, is_active = _load_edge(
        slots, query_start, query_len, positions, tokens, parents, max_depth, state, logits, stride,
        softmax_stats, draft_rows, DRAFT_VOCAB_SIZE,
    )  # fmt: skip
    if is_active:
        draft_max, draft_sum = tl.full((), -INF, tl.float32), 0.0
        for start in range(0, DRAFT_VOCAB_SIZE, BLOCK):
            block_columns = start + tl.arange(0, BLOCK)
            target_ids = map_to_target_ids(
                token_ids, block_columns, block_columns < DRAFT_VOCAB_SIZE
            )
            scores = load_draft_scores(
                block_columns, target_ids, block_columns < DRAFT_VOCAB_SIZE, drafter, state,
                VOCAB_SIZE,
            )  # fmt: skip
            previous_max, draft_max = draft_max, tl.maximum(draft_max, tl.max(scores))
            draft_sum = draft_sum * tl.exp(previous_max - draft_max) + tl.sum(
                tl.exp(scores - draft_max)
            )
        child = tl.load(target.tokens + target.node_index + 1 + tl.arange(0, 1)).to(tl.int32)
        p, q = _compute_probs(
            child, target, row_stats, drafter, draft_max, draft_sum, draft_columns, state,
            VOCAB_SIZE, DRAFT_VOCAB_SIZE,
        )  # fmt: skip
        tl.store(edges + edge * NUM_EDGE_FIELDS + RATIO, tl.sum(p / tl.maximum(q, TINY)))
        tl.store(edges + edge * NUM_EDGE_FIELDS + DRAFT_MAX, draft_max)
        tl.store(edges + edge * NUM_EDGE_FIELDS + DRAFT_SUM, draft_sum)


@triton.jit(do_not_specialize=_CHAIN_ARGS)
def _sample_residual_chunks_kernel(
    slots, query_start, query_len, positions, tokens, parents, max_depth, state: SamplingState,
    logits, stride, softmax_stats, draft_rows, draft_columns, edges, residuals,
    VOCAB_SIZE: tl.constexpr, DRAFT_VOCAB_SIZE: tl.constexpr, CHUNK_SIZE: tl.constexpr,
    NUM_CHUNKS: tl.constexpr, BLOCK_VERIFICATION: tl.constexpr, PER_STEP_NOISE: tl.constexpr,
    FLOAT64: tl.constexpr,
):  # fmt: skip
    target, drafter, row_stats, edge, is_active = _load_edge(
        slots, query_start, query_len, positions, tokens, parents, max_depth, state, logits, stride,
        softmax_stats, draft_rows, DRAFT_VOCAB_SIZE,
    )  # fmt: skip
    if is_active:
        weight = 1.0
        if BLOCK_VERIFICATION:
            ancestor_edge = edge - target.node_index
            while ancestor_edge < edge:
                weight = tl.minimum(
                    weight * tl.load(edges + ancestor_edge * NUM_EDGE_FIELDS + RATIO), 1.0
                )
                ancestor_edge += 1
        chunk = tl.program_id(2)
        target_ids = chunk * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)
        draft_max = tl.load(edges + edge * NUM_EDGE_FIELDS + DRAFT_MAX)
        draft_sum = tl.load(edges + edge * NUM_EDGE_FIELDS + DRAFT_SUM)
        p, q = _compute_probs(
            target_ids, target, row_stats, drafter, draft_max, draft_sum, draft_columns, state,
            VOCAB_SIZE, DRAFT_VOCAB_SIZE,
        )  # fmt: skip
        residual = tl.maximum(weight * p - q, 0.0)
        seed = derive_seed(state, target.slot, target.position, TARGET_STREAM, PER_STEP_NOISE)
        scores = tl.log(tl.maximum(residual, TINY)) + sample_gumbel(seed, target_ids, FLOAT64)
        score, lane = tl.max(tl.where(residual > 0, scores, -INF), 0, return_indices=True)
        partial = residuals + edge * NUM_RESIDUAL_FIELDS * NUM_CHUNKS + chunk
        tl.store(partial + SCORE * NUM_CHUNKS, score)
        tl.store(partial + TOKEN * NUM_CHUNKS, chunk * CHUNK_SIZE + lane)
        tl.store(partial + RESIDUAL_MASS * NUM_CHUNKS, tl.sum(residual))


@triton.jit(do_not_specialize=_CHAIN_ARGS)
def _accept_tokens_kernel(
    slots, query_start, query_len, positions, tokens, parents, max_depth, state: SamplingState,
    edges, residuals, samples, num_usable,
    NUM_CHUNKS: tl.constexpr, BLOCK_CHUNKS: tl.constexpr, BLOCK_VERIFICATION: tl.constexpr,
    PER_STEP_NOISE: tl.constexpr,
):  # fmt: skip
    request, chunks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_CHUNKS)
    slot, start = tl.load(slots + request), tl.load(query_start + request)
    length = tl.load(query_len + request)
    usable_len = length
    if tl.load(state.temperature + slot) > 0:
        weight, node = 1.0, start
        while node < start + length:
            edge, has_child = request * max_depth + node - start, node + 1 < start + length
            partial = residuals + edge * NUM_RESIDUAL_FIELDS * NUM_CHUNKS + chunks
            valid = (chunks < NUM_CHUNKS) & to_mask(has_child)
            scores = tl.load(partial + SCORE * NUM_CHUNKS, valid, -INF)
            residual_token = reduce_argmax(
                scores, tl.load(partial + TOKEN * NUM_CHUNKS, valid, 0)
            ).to(tl.int64)
            residual_mass = tl.sum(tl.load(partial + RESIDUAL_MASS * NUM_CHUNKS, valid, 0)).to(
                tl.float32
            )
            ratio = tl.load(edges + edge * NUM_EDGE_FIELDS + RATIO, has_child, 0)
            u = sample_uniform(
                derive_seed(
                    state, slot, tl.load(positions + node), ACCEPTANCE_STREAM, PER_STEP_NOISE
                )
            )
            target_token = tl.load(samples + node)
            token = tl.where(residual_mass > 0, residual_token, target_token)
            if BLOCK_VERIFICATION:
                # NaN logits end the chain. Their p is 0, so the weight is 0 below them.
                residual_mass = tl.where(has_child & (target_token >= 0), residual_mass, weight)
                is_accepted = (u * (residual_mass + (1 - weight)) < residual_mass) | (node == start)
                usable_len = tl.where(is_accepted, node - start + 1, usable_len)
                weight = tl.minimum(weight * ratio, 1.0)
            else:
                token = tl.where(u < ratio, tl.load(tokens + node + 1, has_child, 0), token)
            tl.store(samples + node, token, target_token >= 0)
            node += 1
        if BLOCK_VERIFICATION:
            tl.debug_barrier()
            node = start
            while node + 1 < start + usable_len:
                tl.store(samples + node, tl.load(tokens + node + 1), tl.load(samples + node) >= 0)
                node += 1
    tl.store(num_usable + request, usable_len)
