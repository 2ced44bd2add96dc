"""Gumbel top-k sampling in two launches: a top-k per vocabulary chunk, then a merge per row."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from trtllm_dyndraft.ops.sampling_state import DRAFT_STREAM, NoiseConfig, SamplingState
from trtllm_dyndraft.ops.triton.launch import (
    INF,
    get_pdl_options,
    next_power_of_2,
    pdl_wait,
    wrap_constants,
)
from trtllm_dyndraft.ops.triton.logits_processors import (
    load_draft_scores,
    load_root_node,
    map_to_target_ids,
)
from trtllm_dyndraft.ops.triton.noise import derive_seed, sample_gumbel
from trtllm_dyndraft.ops.triton.sampling import (
    CHUNK_MAX,
    CHUNK_SUM,
    LOGIT,
    NUM_PARTIAL_FIELDS,
    SCORE,
    TOKEN,
    get_score_dtype,
    reduce_argmax,
    split_vocabulary,
)

wrap_constants(globals())

MAX_CHUNK_SIZE = 2048


def sample_draft_tokens(
    logits: Tensor,
    token_ids: Tensor | None,
    slots: Tensor,
    positions: Tensor,
    draft_topk: int,
    state: SamplingState,
    noise: NoiseConfig,
) -> tuple[Tensor, Tensor]:
    num_rows, draft_vocab_size = logits.shape
    chunk_size, num_chunks = split_vocabulary(draft_vocab_size, MAX_CHUNK_SIZE)
    partials = logits.new_empty(
        num_rows, draft_topk, NUM_PARTIAL_FIELDS.value, num_chunks, dtype=get_score_dtype(noise)
    )
    tokens = slots.new_empty(num_rows, draft_topk)
    probs = logits.new_empty(num_rows, draft_topk, dtype=torch.float32)
    _sample_draft_chunks_kernel[num_rows, num_chunks](
        logits, logits.stride(0), token_ids, slots.contiguous(), positions.contiguous(), draft_topk,
        state, partials, state.logit_bias.shape[1], draft_vocab_size, chunk_size, num_chunks,
        *noise, **get_pdl_options(logits.device),
    )  # fmt: skip
    _merge_draft_chunks_kernel[(num_rows,)](
        partials, token_ids, draft_topk, tokens, probs, num_chunks,
        next_power_of_2(num_chunks), num_warps=1, **get_pdl_options(logits.device),
    )  # fmt: skip
    return tokens, probs


@triton.jit(do_not_specialize=["slots", "positions", "draft_topk"])
def _sample_draft_chunks_kernel(
    logits, stride, token_ids, slots, positions, draft_topk, state: SamplingState, partials,
    VOCAB_SIZE: tl.constexpr, DRAFT_VOCAB_SIZE: tl.constexpr, CHUNK_SIZE: tl.constexpr,
    NUM_CHUNKS: tl.constexpr, PER_STEP_NOISE: tl.constexpr, FLOAT64: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """Write one chunk's top `draft_topk` tokens, its maximum logit and its softmax sum."""
    row, chunk, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, CHUNK_SIZE)
    pdl_wait(USE_PDL)
    node = load_root_node(
        logits + row * stride, tl.load(slots + row), tl.load(positions + row), state
    )
    columns = chunk * CHUNK_SIZE + lanes
    target_ids = map_to_target_ids(token_ids, columns, columns < DRAFT_VOCAB_SIZE)
    values = load_draft_scores(
        columns, target_ids, columns < DRAFT_VOCAB_SIZE, node, state, VOCAB_SIZE
    )
    scores = values.to(partials.dtype.element_ty)
    if node.is_sampled:
        seed = derive_seed(state, node.slot, node.position, DRAFT_STREAM, PER_STEP_NOISE)
        scores += sample_gumbel(seed, target_ids, FLOAT64)

    partial = partials + row * draft_topk * NUM_PARTIAL_FIELDS * NUM_CHUNKS + chunk
    chunk_max = tl.max(values)
    tl.store(partial + CHUNK_MAX * NUM_CHUNKS, chunk_max)
    tl.store(partial + CHUNK_SUM * NUM_CHUNKS, tl.sum(tl.exp(values - chunk_max)))
    rank = 0
    while rank < draft_topk:
        score, lane = tl.max(scores, 0, return_indices=True)
        column = chunk * CHUNK_SIZE + lane
        tl.store(partial + SCORE * NUM_CHUNKS, score)
        tl.store(partial + TOKEN * NUM_CHUNKS, column)
        tl.store(partial + LOGIT * NUM_CHUNKS, tl.max(tl.where(lanes == lane, values, -INF)))
        scores = tl.where(lanes == lane, -INF, scores)
        partial += NUM_PARTIAL_FIELDS * NUM_CHUNKS
        rank += 1


@triton.jit(do_not_specialize=["draft_topk"])
def _merge_draft_chunks_kernel(
    partials, token_ids, draft_topk, tokens, probs,
    NUM_CHUNKS: tl.constexpr, BLOCK_CHUNKS: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Merge the chunks' sorted top-k lists, with one cursor for each chunk."""
    row, chunks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_CHUNKS)
    cursors = partials + row * draft_topk * NUM_PARTIAL_FIELDS * NUM_CHUNKS + chunks
    valid = chunks < NUM_CHUNKS
    pdl_wait(USE_PDL)
    chunk_maxes = tl.load(cursors + CHUNK_MAX * NUM_CHUNKS, valid, -INF)
    row_max = tl.max(chunk_maxes)
    row_sum = tl.sum(
        tl.load(cursors + CHUNK_SUM * NUM_CHUNKS, valid, 0) * tl.exp(chunk_maxes - row_max)
    )
    rank = 0
    while rank < draft_topk:
        scores = tl.load(cursors + SCORE * NUM_CHUNKS, valid, -INF)
        column = reduce_argmax(scores, tl.load(cursors + TOKEN * NUM_CHUNKS, valid, 0)).to(tl.int32)
        value = reduce_argmax(scores, tl.load(cursors + LOGIT * NUM_CHUNKS, valid, 0))
        tl.store(tokens + row * draft_topk + rank, map_to_target_ids(token_ids, column, True))
        tl.store(probs + row * draft_topk + rank, tl.exp(value - row_max) / row_sum)
        cursors += tl.where(chunks == tl.argmax(scores, 0), NUM_PARTIAL_FIELDS * NUM_CHUNKS, 0)
        rank += 1
