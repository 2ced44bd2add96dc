"""Gumbel-max sampling in two launches: an argmax per vocabulary chunk, then a reduction per row.

Nothing is sorted, and top-p needs no threshold: one pass tests whether the argmax lies in the
nucleus. If it does not, the token with the next highest score is tested.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trtllm_dyndraft.ops.metadata import DraftTree
from trtllm_dyndraft.ops.sampling_state import (
    BANNED_LOGIT_THRESHOLD,
    COUNT_INCREMENT,
    MAX_LOGIT,
    TARGET_STREAM,
    NoiseConfig,
    SamplingState,
)
from trtllm_dyndraft.ops.triton.launch import INF, cdiv, next_power_of_2, to_mask, wrap_constants
from trtllm_dyndraft.ops.triton.logits_processors import (
    Node,
    apply_logits_processors,
    load_node,
    load_target_logits,
    search_logit_threshold,
    sum_mass_above,
)
from trtllm_dyndraft.ops.triton.noise import derive_seed, sample_gumbel

wrap_constants(globals())

MAX_CHUNK_SIZE = 4096
# Greedy rows are memory-bound, so occupancy matters more than a sampled row's register spills.
_MAX_REGISTERS = 64

# A chunk's partial result: the noisy score, token and logit of its argmax, its maximum logit, and
# its softmax sum.
SCORE, TOKEN, LOGIT, CHUNK_MAX, CHUNK_SUM, NUM_PARTIAL_FIELDS = map(tl.constexpr, range(6))
# A row's softmax statistics. For logit(x) >= logit_threshold,
# p(x) = exp((logit(x) - row_max) * inv_temperature) / row_sum.
LOGIT_THRESHOLD, ROW_MAX, ROW_SUM, NUM_SOFTMAX_STATS = map(tl.constexpr, range(4))

_TREE_FIELDS = ["slots", "positions", "tokens", "parents", "depths", "cache_index"]


def sample_target_tokens(
    logits: Tensor, tree: DraftTree, state: SamplingState, noise: NoiseConfig
) -> Tensor:
    return sample_nodes(logits, tree, state, noise, range(len(logits)), None)


def compute_target_logprobs(
    logits: Tensor, tree: DraftTree, state: SamplingState, nodes: slice
) -> Tensor:
    node_range, vocab_size = range(len(logits))[nodes], logits.shape[1]
    softmax_stats = logits.new_empty(len(node_range), NUM_SOFTMAX_STATS.value, dtype=torch.float32)
    sample_nodes(
        logits, tree, state, NoiseConfig(per_step=False, float64=False), node_range, softmax_stats
    )
    scores = logits.new_empty(len(node_range), vocab_size, dtype=torch.float32)
    chunk_size, num_chunks = split_vocabulary(vocab_size, MAX_CHUNK_SIZE)
    _write_truncated_scores_kernel[len(node_range), num_chunks](
        *_get_node_args(logits, tree, node_range), state, softmax_stats, scores, vocab_size,
        chunk_size, num_warps=8,
    )  # fmt: skip
    return scores.log_softmax(1)


def update_token_history(emitted_tokens: Tensor, slots: Tensor, state: SamplingState) -> None:
    _update_token_history_kernel[(len(slots),)](
        emitted_tokens, *emitted_tokens.stride(), emitted_tokens.shape[1], slots.contiguous(),
        state, state.logit_bias.shape[1], num_warps=1,
    )  # fmt: skip


def sample_nodes(
    logits: Tensor,
    tree: DraftTree,
    state: SamplingState,
    noise: NoiseConfig,
    node_range: range,
    softmax_stats: Tensor | None,
) -> Tensor:
    """Return a sample for each node in `node_range`. Also fill `softmax_stats`, if given."""
    vocab_size, args = logits.shape[1], _get_node_args(logits, tree, node_range)
    chunk_size, num_chunks = split_vocabulary(vocab_size, MAX_CHUNK_SIZE)
    partials = logits.new_empty(
        len(node_range), NUM_PARTIAL_FIELDS.value, num_chunks, dtype=get_score_dtype(noise)
    )
    samples = tree.tokens.new_empty(len(node_range))
    _sample_chunks_kernel[len(node_range), num_chunks](
        *args, state, partials, vocab_size, chunk_size, num_chunks, *noise, num_warps=8,
        maxnreg=_MAX_REGISTERS,
    )  # fmt: skip
    _reduce_samples_kernel[(len(node_range),)](
        *args, state, partials, samples, softmax_stats, vocab_size, chunk_size, num_chunks,
        next_power_of_2(num_chunks), *noise, num_warps=16,
    )  # fmt: skip
    return samples


def split_vocabulary(vocab_size: int, max_chunk_size: int) -> tuple[int, int]:
    """Return the chunk size, which is a power of two, and the number of chunks."""
    chunk_size = min(next_power_of_2(vocab_size), max_chunk_size)
    return chunk_size, cdiv(vocab_size, chunk_size)


def get_score_dtype(noise: NoiseConfig) -> torch.dtype:
    return torch.float64 if noise.float64 else torch.float32


def _get_node_args(logits: Tensor, tree: DraftTree, node_range: range) -> tuple[Any, ...]:
    columns = (getattr(tree, name).contiguous() for name in _TREE_FIELDS)
    return logits, logits.stride(0), node_range.start, *columns


@triton.jit
def _load_tree_node(
    logits, index, slots, positions, tokens, parents, depths, cache_index, state: SamplingState
):
    """Return the node at packed `index`, and False if it is padding."""
    slot, position = tl.load(slots + index), tl.load(positions + index)
    depth, node_cache_index = tl.load(depths + index), tl.load(cache_index + index)
    node_index = tl.where(
        (node_cache_index >= 0) & (depth > 0), node_cache_index - position + depth, 0
    )
    root = index - node_index
    node = load_node(logits, slot, position, tokens + root, parents + root, node_index, state)
    return node, node_cache_index >= 0


@triton.jit
def _sample_chunk(
    values, start, node: Node, state: SamplingState,
    PER_STEP_NOISE: tl.constexpr, FLOAT64: tl.constexpr,
):  # fmt: skip
    """Return the noisy score, token and logit of the argmax of the chunk at `start`."""
    lanes = tl.arange(0, values.shape[0])
    seed = derive_seed(state, node.slot, node.position, TARGET_STREAM, PER_STEP_NOISE)
    scores = values * node.inv_temperature + sample_gumbel(seed, start + lanes, FLOAT64)
    score, lane = tl.max(scores, 0, return_indices=True)
    return score, start + lane, tl.max(tl.where(lanes == lane, values, -INF))


@triton.jit(do_not_specialize=["first_node", *_TREE_FIELDS])
def _sample_chunks_kernel(
    logits, stride, first_node, slots, positions, tokens, parents, depths, cache_index,
    state: SamplingState, partials,
    VOCAB_SIZE: tl.constexpr, CHUNK_SIZE: tl.constexpr, NUM_CHUNKS: tl.constexpr,
    PER_STEP_NOISE: tl.constexpr, FLOAT64: tl.constexpr,
):  # fmt: skip
    """Write one chunk's partial result. A NaN logit is reported as an infinite score."""
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    logits += (first_node + row) * stride
    token_ids = chunk * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)
    raw_logits = tl.load(logits + token_ids, token_ids < VOCAB_SIZE, 0.0).to(tl.float32)
    node, _ = _load_tree_node(
        logits, first_node + row, slots, positions, tokens, parents, depths, cache_index, state
    )
    values = apply_logits_processors(
        raw_logits, token_ids, token_ids < VOCAB_SIZE, node, state, VOCAB_SIZE, MAX_LOGIT
    )
    chunk_max, lane = tl.max(
        tl.where(raw_logits == raw_logits, values, INF), 0, return_indices=True
    )

    partial = partials + row * NUM_PARTIAL_FIELDS * NUM_CHUNKS + chunk
    if node.is_sampled & (chunk_max < INF):
        score, token, value = _sample_chunk(
            values, chunk * CHUNK_SIZE, node, state, PER_STEP_NOISE, FLOAT64
        )
        tl.store(partial + SCORE * NUM_CHUNKS, score)
        tl.store(partial + TOKEN * NUM_CHUNKS, token)
        tl.store(partial + LOGIT * NUM_CHUNKS, value)
        tl.store(partial + CHUNK_MAX * NUM_CHUNKS, chunk_max)
        tl.store(
            partial + CHUNK_SUM * NUM_CHUNKS,
            tl.sum(tl.exp((values - chunk_max) * node.inv_temperature)),
        )
    else:
        tl.store(partial + SCORE * NUM_CHUNKS, chunk_max)
        tl.store(partial + TOKEN * NUM_CHUNKS, chunk * CHUNK_SIZE + lane)


@triton.jit
def reduce_argmax(scores, field):
    """Return the entry of `field` at the argmax of `scores`."""
    return tl.sum(tl.where(tl.arange(0, scores.shape[0]) == tl.argmax(scores, 0), field, 0))


@triton.jit(do_not_specialize=["first_node", *_TREE_FIELDS])
def _reduce_samples_kernel(
    logits, stride, first_node, slots, positions, tokens, parents, depths, cache_index,
    state: SamplingState, partials, samples, softmax_stats,
    VOCAB_SIZE: tl.constexpr, CHUNK_SIZE: tl.constexpr, NUM_CHUNKS: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr, PER_STEP_NOISE: tl.constexpr, FLOAT64: tl.constexpr,
):  # fmt: skip
    """Select the token with the highest score among those that min-p, top-k and top-p keep."""
    row, chunks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_CHUNKS)
    partial, valid = partials + row * NUM_PARTIAL_FIELDS * NUM_CHUNKS + chunks, chunks < NUM_CHUNKS
    scores = tl.load(partial + SCORE * NUM_CHUNKS, valid, -INF)
    chunk_tokens = tl.load(partial + TOKEN * NUM_CHUNKS, valid, 0).to(tl.int32)
    node, is_not_padding = _load_tree_node(
        logits + (first_node + row) * stride, first_node + row,
        slots, positions, tokens, parents, depths, cache_index, state,
    )  # fmt: skip
    max_score = tl.max(scores)
    row_max, row_sum = max_score.to(tl.float32), 1.0
    low = tl.minimum(row_max, BANNED_LOGIT_THRESHOLD)

    if node.is_sampled & is_not_padding & (max_score < INF):
        values = tl.load(partial + LOGIT * NUM_CHUNKS, valid, -INF).to(tl.float32)
        chunk_maxes = tl.load(partial + CHUNK_MAX * NUM_CHUNKS, valid, -INF).to(tl.float32)
        chunk_sums = tl.load(partial + CHUNK_SUM * NUM_CHUNKS, valid, 0).to(tl.float32)
        top_k, top_p = tl.load(state.top_k + node.slot), tl.load(state.top_p + node.slot)
        row_max = tl.max(chunk_maxes)
        row_sum = tl.sum(chunk_sums * tl.exp((chunk_maxes - row_max) * node.inv_temperature))
        low = tl.maximum(
            row_max - tl.load(state.min_p_logit_gap + node.slot),
            tl.minimum(row_max, BANNED_LOGIT_THRESHOLD),
        )
        if top_k > 0:
            low = search_logit_threshold(
                low, row_max, 0.0, top_k.to(tl.float32), node, state, VOCAB_SIZE, CHUNK_SIZE
            )
        if (low > BANNED_LOGIT_THRESHOLD) & (top_p < 1):
            row_sum = sum_mass_above(
                low, row_max, node.inv_temperature, node, state, VOCAB_SIZE, CHUNK_SIZE, True
            )[0]

        # The threshold lies in [low, high]. Only `softmax_stats` needs its exact value.
        max_mass, high = top_p * row_sum, tl.where(top_p < 1, row_max, low)
        if softmax_stats is not None:
            if top_p < 1:
                low = search_logit_threshold(
                    low, row_max, node.inv_temperature, max_mass, node, state, VOCAB_SIZE,
                    CHUNK_SIZE,
                )  # fmt: skip
            if low > BANNED_LOGIT_THRESHOLD:
                row_sum = sum_mass_above(
                    low, row_max, node.inv_temperature, node, state, VOCAB_SIZE, CHUNK_SIZE, True
                )[0]
            high = low
        value = reduce_argmax(scores, values)
        while value < high:
            if value >= low:
                mass_above, next_above, _ = sum_mass_above(
                    value, row_max, node.inv_temperature, node, state, VOCAB_SIZE, CHUNK_SIZE
                )
                low = tl.where(mass_above < max_mass, low, next_above)
                high = tl.where(mass_above < max_mass, value, high)
            else:  # The argmax is truncated, so its chunk is sampled again above `low`.
                chunk = tl.argmax(scores, 0)
                kept = load_target_logits(
                    chunk * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE), node, state, VOCAB_SIZE
                )
                kept = tl.where(kept >= low, kept, -INF)
                score, token, value = _sample_chunk(
                    kept, chunk * CHUNK_SIZE, node, state, PER_STEP_NOISE, FLOAT64
                )
                scores = tl.where(chunks == chunk, score, scores)
                chunk_tokens = tl.where(chunks == chunk, token, chunk_tokens)
                values = tl.where(chunks == chunk, tl.where(value > -INF, value, INF), values)
                value = reduce_argmax(scores, values)

    tl.store(samples + row, tl.where(max_score < INF, reduce_argmax(scores, chunk_tokens), -1))
    if softmax_stats is not None:
        tl.store(softmax_stats + row * NUM_SOFTMAX_STATS + LOGIT_THRESHOLD, low)
        tl.store(softmax_stats + row * NUM_SOFTMAX_STATS + ROW_MAX, row_max)
        tl.store(softmax_stats + row * NUM_SOFTMAX_STATS + ROW_SUM, row_sum)


@triton.jit
def load_truncated_scores(
    token_ids, row_stats, node: Node, state: SamplingState, VOCAB_SIZE: tl.constexpr
):
    """Return log(p * row_sum), which is -inf for a truncated token."""
    values = load_target_logits(token_ids, node, state, VOCAB_SIZE)
    kept = values >= tl.load(row_stats + LOGIT_THRESHOLD)
    return tl.where(kept, (values - tl.load(row_stats + ROW_MAX)) * node.inv_temperature, -INF)


@triton.jit(do_not_specialize=["first_node", *_TREE_FIELDS])
def _write_truncated_scores_kernel(
    logits, stride, first_node, slots, positions, tokens, parents, depths, cache_index,
    state: SamplingState, softmax_stats, out,
    VOCAB_SIZE: tl.constexpr, CHUNK_SIZE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    token_ids = tl.program_id(1) * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)
    node, _ = _load_tree_node(
        logits + (first_node + row) * stride, first_node + row,
        slots, positions, tokens, parents, depths, cache_index, state,
    )  # fmt: skip
    scores = load_truncated_scores(
        token_ids, softmax_stats + row * NUM_SOFTMAX_STATS, node, state, VOCAB_SIZE
    )
    tl.store(out + row * VOCAB_SIZE + token_ids, scores, token_ids < VOCAB_SIZE)


@triton.jit(do_not_specialize=["emitted_tokens", "row_stride", "column_stride", "width", "slots"])
def _update_token_history_kernel(
    emitted_tokens, row_stride, column_stride, width, slots, state: SamplingState,
    VOCAB_SIZE: tl.constexpr,
):  # fmt: skip
    request, columns = tl.program_id(0), tl.arange(0, 32)
    slot = tl.load(slots + request)
    has_logits_processors = tl.load(state.has_logits_processors + slot) > 0
    start = 0
    while start < width:
        pointers = emitted_tokens + request * row_stride + (start + columns) * column_stride
        tokens = tl.load(pointers, start + columns < width, -1)
        entries = state.token_history + slot * VOCAB_SIZE + tokens
        tl.atomic_add(
            entries, COUNT_INCREMENT, (tokens >= 0) & to_mask(has_logits_processors), sem="relaxed"
        )
        tl.atomic_add(state.seq_lens + slot, tl.sum((tokens >= 0).to(tl.int64)), sem="relaxed")
        start += 32
