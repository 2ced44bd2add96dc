"""Device functions that load a row of logits, process it, and search its truncation threshold.

The logits processors are applied again at each load, so no processed copy is stored.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from trtllm_dyndraft.ops.sampling_state import (
    COUNT_INCREMENT,
    END_TOKEN_FLAG,
    IGNORED_PROMPT_FLAG,
    MAX_DRAFT_LOGIT,
    MAX_LOGIT,
    SamplingState,
)
from trtllm_dyndraft.ops.triton.launch import INF, wrap_constants

wrap_constants(globals())


class Node(NamedTuple):
    """One row of logits, with its request and its index in the draft tree."""

    logits: tl.tensor  # a pointer to the row
    slot: tl.tensor
    position: tl.tensor
    tokens: tl.tensor  # pointers to the request's root in the tree
    parents: tl.tensor
    node_index: tl.tensor  # relative to the root
    has_logits_processors: tl.tensor
    is_sampled: tl.tensor
    inv_temperature: tl.tensor  # 1 / temperature, or 1 if greedy


@triton.jit
def load_node(logits, slot, position, tokens, parents, node_index, state: SamplingState):
    temperature = tl.load(state.temperature + slot)
    has_processors, is_sampled = tl.load(state.has_logits_processors + slot) > 0, temperature > 0
    inv_temperature = 1 / tl.where(is_sampled, temperature, 1.0)
    return Node(
        logits,
        slot,
        position,
        tokens,
        parents,
        node_index,
        has_processors,
        is_sampled,
        inv_temperature,
    )


@triton.jit
def load_root_node(logits, slot, position, state: SamplingState):
    """Return a node without ancestors, for draft logits. Its tree pointers are never read."""
    return load_node(logits, slot, position, state.seeds, state.seeds, tl.zeros_like(slot), state)


@triton.jit
def apply_logits_processors(
    raw_logits, token_ids, valid, node: Node, state: SamplingState,
    VOCAB_SIZE: tl.constexpr, BOUND: tl.constexpr,
):  # fmt: skip
    """Apply the bias, the penalties and the `min_tokens` mask. Return -inf only if not `valid`."""
    values = raw_logits.to(tl.float32)
    values = tl.clamp(tl.where(values == values, values, 0.0), -BOUND, BOUND)
    if node.has_logits_processors:
        history = tl.load(state.token_history + node.slot * VOCAB_SIZE + token_ids, valid, 0)
        values += tl.load(state.logit_bias + node.slot * VOCAB_SIZE + token_ids, valid, 0.0)
        node_index = node.node_index
        while node_index > 0:
            history += tl.where(
                token_ids == tl.load(node.tokens + node_index).to(tl.int32), COUNT_INCREMENT, 0
            )
            node_index = tl.load(node.parents + node_index)
        repetition_penalty = tl.load(state.repetition_penalty + node.slot)
        penalised = tl.where(values > 0, values / repetition_penalty, values * repetition_penalty)
        values = tl.where(history >= IGNORED_PROMPT_FLAG, penalised, values)
        counts = (history // COUNT_INCREMENT).to(tl.float32)
        values = tl.fma(-counts, tl.load(state.frequency_penalty + node.slot), values)
        values -= tl.where(counts > 0, tl.load(state.presence_penalty + node.slot), 0.0)
        is_before_min_tokens = node.position < tl.load(state.min_end_position + node.slot)
        values = tl.where(is_before_min_tokens & ((history & END_TOKEN_FLAG) > 0), -BOUND, values)
        values = tl.clamp(values, -BOUND, BOUND)
    return tl.where(valid, values, -INF)


@triton.jit
def load_target_logits(token_ids, node: Node, state: SamplingState, VOCAB_SIZE: tl.constexpr):
    valid = token_ids < VOCAB_SIZE
    raw_logits = tl.load(node.logits + token_ids, valid, 0.0)
    return apply_logits_processors(raw_logits, token_ids, valid, node, state, VOCAB_SIZE, MAX_LOGIT)


@triton.jit
def load_draft_scores(
    columns, token_ids, valid, node: Node, state: SamplingState, VOCAB_SIZE: tl.constexpr
):
    raw_logits = tl.load(node.logits + columns, valid, 0.0)
    return (
        apply_logits_processors(
            raw_logits, token_ids, valid, node, state, VOCAB_SIZE, MAX_DRAFT_LOGIT
        )
        * node.inv_temperature
    )


@triton.jit
def map_to_target_ids(token_ids, columns, valid):
    """Return the target's ids of draft vocabulary `columns`. None for `token_ids` is identity."""
    if token_ids is not None:
        columns = tl.load(token_ids + columns, valid, 0).to(tl.int32)
    return columns


@triton.jit
def sum_mass_above(
    pivot, row_max, scale, node: Node, state: SamplingState,
    VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr, INCLUSIVE: tl.constexpr = False,
):  # fmt: skip
    """Return the mass above `pivot`, and the nearest value on each side of it, in one pass.

    A value's mass is exp((value - row_max) * scale), so `scale=0` counts the values.
    """
    mass_above = tl.zeros([BLOCK], tl.float32)
    next_above, next_below = tl.full([BLOCK], INF, tl.float32), tl.full([BLOCK], -INF, tl.float32)
    lanes = tl.arange(0, BLOCK)
    prefetched = tl.load(node.logits + lanes, lanes < VOCAB_SIZE, 0.0)
    for start in range(0, VOCAB_SIZE, BLOCK):
        token_ids, raw_logits = start + lanes, prefetched
        prefetched = tl.load(node.logits + token_ids + BLOCK, token_ids + BLOCK < VOCAB_SIZE, 0.0)
        values = apply_logits_processors(
            raw_logits, token_ids, token_ids < VOCAB_SIZE, node, state, VOCAB_SIZE, MAX_LOGIT
        )
        is_above = values >= pivot if INCLUSIVE else values > pivot
        mass_above += tl.where(is_above, tl.exp((tl.maximum(values, pivot) - row_max) * scale), 0.0)
        next_above = tl.minimum(next_above, tl.where(is_above, values, INF))
        next_below = tl.maximum(next_below, tl.where(is_above, -INF, values))
    return tl.sum(mass_above), tl.min(next_above), tl.max(next_below)


@triton.jit
def search_logit_threshold(
    low, row_max, scale, max_mass, node: Node, state: SamplingState,
    VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Return the lowest value >= `low` that has less than `max_mass` above it, by bisection.

    Both bounds move to values of the row, so the result is exact.
    """
    high = row_max
    while low < high:
        middle = (low + high) * 0.5
        pivot = tl.where(middle < high, middle, low)
        mass_above, next_above, next_below = sum_mass_above(
            pivot, row_max, scale, node, state, VOCAB_SIZE, BLOCK
        )
        low, high = (
            tl.where(mass_above < max_mass, low, next_above),
            tl.where(mass_above < max_mass, next_below, high),
        )
    return low
