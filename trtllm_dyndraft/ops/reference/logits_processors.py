"""Defines the target's distribution p and the drafter's distribution q.

x = logits + logit_bias
x = x / repetition_penalty if x > 0 else x * repetition_penalty, for a token in the history
x = x - frequency_penalty * count - presence_penalty * (count > 0)
x = -bound, for an end token before min_tokens

p = softmax(x / temperature) over the tokens that min-p, top-k and top-p keep
q = softmax(x / temperature) over the draft vocabulary
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from trtllm_dyndraft.ops.metadata import DraftTree
from trtllm_dyndraft.ops.sampling_state import (
    BANNED_LOGIT_THRESHOLD,
    COUNT_INCREMENT,
    END_TOKEN_FLAG,
    IGNORED_PROMPT_FLAG,
    MAX_DRAFT_LOGIT,
    MAX_LOGIT,
    SamplingState,
)

_MAX_CHUNK_LOGITS = 1 << 16  # bounds the temporaries, which then fit in the CPU cache


def split_rows(rows: np.ndarray, vocab_size: int) -> Iterator[np.ndarray]:
    """Split row indices into chunks of at most _MAX_CHUNK_LOGITS logits, or of one row."""
    size = max(1, _MAX_CHUNK_LOGITS // vocab_size)
    return (rows[start : start + size] for start in range(0, len(rows), size))


def process_target_logits(
    logits: Tensor, nodes: np.ndarray, tree: DraftTree, state: SamplingState
) -> np.ndarray:
    """Return x at `nodes`. The draft tokens on the path to a node count as history."""
    slots, positions = tree.slots.numpy()[nodes], tree.positions.numpy()[nodes]
    x = _gather_finite_rows(logits, nodes, MAX_LOGIT)
    rows = np.flatnonzero(state.has_logits_processors.numpy()[slots])
    if len(rows):
        history = state.token_history.numpy()[slots[rows]]
        ancestors, parents = nodes[rows], tree.get_packed_parents().numpy()
        depths = tree.depths.numpy()[ancestors] * (tree.cache_index.numpy()[ancestors] >= 0)
        for distance in range(depths.max()):
            deeper = np.flatnonzero(depths > distance)
            history[deeper, tree.tokens.numpy()[ancestors[deeper]]] += COUNT_INCREMENT
            ancestors[deeper] = parents[ancestors[deeper]]
        x[rows] = apply_logits_processors(
            x[rows], history, slice(None), slots[rows], positions[rows], state, MAX_LOGIT
        )
    return x


def compute_truncated_logits(
    logits: Tensor, nodes: np.ndarray, tree: DraftTree, state: SamplingState
) -> np.ndarray:
    """Return x at `nodes`, with -inf for the tokens that min-p, top-k and top-p remove."""
    x = process_target_logits(logits, nodes, tree, state)
    np.copyto(x, -np.inf, where=x < _compute_logit_thresholds(x, tree.slots.numpy()[nodes], state))
    return x


def compute_target_scores(
    logits: Tensor, nodes: np.ndarray, tree: DraftTree, state: SamplingState
) -> Tensor:
    """Return (x - max x) / temperature at `nodes`, truncated. Its softmax is p."""
    x = compute_truncated_logits(logits, nodes, tree, state)
    x -= x.max(1, keepdims=True)
    x *= get_inv_temperatures(tree.slots.numpy()[nodes], state)
    return torch.from_numpy(x)


def process_draft_logits(
    logits: Tensor,
    logit_rows: np.ndarray,
    token_ids: Tensor | None,
    slots: np.ndarray,
    positions: np.ndarray,
    state: SamplingState,
) -> np.ndarray:
    """Return x / temperature for `logits[logit_rows]`. Draft tokens do not count as history."""
    x = _gather_finite_rows(logits, logit_rows, MAX_DRAFT_LOGIT)
    rows = np.flatnonzero(state.has_logits_processors.numpy()[slots])
    if len(rows):
        columns = slice(logits.shape[1]) if token_ids is None else token_ids.numpy()
        history = state.token_history.numpy()[slots[rows]][:, columns]
        x[rows] = apply_logits_processors(
            x[rows], history, columns, slots[rows], positions[rows], state, MAX_DRAFT_LOGIT
        )
    x *= get_inv_temperatures(slots, state)
    return x


def apply_logits_processors(
    logits: np.ndarray,
    history: np.ndarray,
    token_ids: np.ndarray | slice,
    slots: np.ndarray,
    positions: np.ndarray,
    state: SamplingState,
    bound: float,
) -> np.ndarray:
    """Return x, clamped to [-bound, bound]. `logits` and `history` are [rows, token_ids]."""
    logits = logits + state.logit_bias.numpy()[slots][:, token_ids]
    # After the bias, only tokens with a history entry change.
    rows, columns = np.divmod(np.flatnonzero(history != 0), history.shape[1])
    entries, slots, x = history[rows, columns], slots[rows], logits[rows, columns]
    counts = (entries // COUNT_INCREMENT).astype(np.float32)
    penalty = np.where(entries >= IGNORED_PROMPT_FLAG, state.repetition_penalty.numpy()[slots], 1)
    x = np.where(x > 0, x / penalty, x * penalty)
    x -= state.frequency_penalty.numpy()[slots] * counts
    x -= state.presence_penalty.numpy()[slots] * (counts > 0)
    is_before_min_tokens = positions[rows] < state.min_end_position.numpy()[slots]
    x[is_before_min_tokens & (entries & END_TOKEN_FLAG > 0)] = -bound
    logits[rows, columns] = x
    return logits.clip(-bound, bound, out=logits)


def get_inv_temperatures(slots: np.ndarray, state: SamplingState) -> np.ndarray:
    """Return [rows, 1]: 1 / temperature, or 1 for a greedy request."""
    temperature = state.temperature.numpy()[slots, None]
    return 1 / np.where(temperature > 0, temperature, 1)


def _gather_finite_rows(logits: Tensor, rows: np.ndarray, bound: float) -> np.ndarray:
    values = logits.index_select(0, torch.from_numpy(rows)).float()
    return values.nan_to_num_().clamp_(-bound, bound).numpy()


def _compute_logit_thresholds(x: np.ndarray, slots: np.ndarray, state: SamplingState) -> np.ndarray:
    """Return [rows, 1]: the lowest x that min-p, then top-k, then top-p keep. Ties are kept."""
    top_k, top_p = state.top_k.numpy()[slots, None], state.top_p.numpy()[slots, None]
    row_max = x.max(1, keepdims=True)
    thresholds = row_max - state.min_p_logit_gap.numpy()[slots, None]
    # Banned tokens are truncated too, unless every token is banned.
    thresholds = np.maximum(thresholds, np.minimum(row_max, BANNED_LOGIT_THRESHOLD))
    if not top_k.any() and (top_p == 1).all():
        return thresholds
    sorted_x = -np.sort(-x)
    # For top_k = 0, index -1 selects the minimum.
    thresholds = np.maximum(thresholds, np.take_along_axis(sorted_x, top_k - 1, 1))
    sorted_x = sorted_x[:, : (x >= thresholds).sum(1, dtype=np.int32).max()]
    mass = np.exp((sorted_x - row_max) * get_inv_temperatures(slots, state)) * (
        sorted_x >= thresholds
    )
    cumulative = torch.from_numpy(mass).cumsum(1).numpy()  # torch accumulates in float64
    last_kept = (cumulative >= top_p * cumulative[:, -1:]).argmax(1, keepdims=True)
    return np.where(top_p < 1, np.take_along_axis(sorted_x, last_kept, 1), thresholds)
