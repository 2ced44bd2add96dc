"""Samples from the drafter's distribution q, which `logits_processors` defines."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from trtllm_dyndraft.ops.reference.logits_processors import process_draft_logits, split_rows
from trtllm_dyndraft.ops.reference.noise import derive_seeds, sample_gumbel
from trtllm_dyndraft.ops.sampling_state import DRAFT_STREAM, NoiseConfig, SamplingState


def sample_draft_tokens(
    logits: Tensor,
    token_ids: Tensor | None,
    slots: Tensor,
    positions: Tensor,
    draft_topk: int,
    state: SamplingState,
    noise: NoiseConfig,
) -> tuple[Tensor, Tensor]:
    """Return [rows, draft_topk] tokens, sampled without replacement, and their q.

    The tokens are the top-k of log q + Gumbel noise. A greedy request gets no noise.
    """
    target_ids = np.arange(logits.shape[1]) if token_ids is None else token_ids.numpy()
    tokens = np.empty((len(logits), draft_topk), np.int64)
    probs = np.empty((len(logits), draft_topk), np.float32)
    for rows in split_rows(np.arange(len(logits)), len(target_ids)):
        row_slots, row_positions = slots.numpy()[rows], positions.numpy()[rows]
        scores = process_draft_logits(logits, rows, token_ids, row_slots, row_positions, state)
        mass = np.exp(scores - scores.max(1, keepdims=True))
        is_sampled = state.temperature.numpy()[row_slots, None] > 0
        if is_sampled.any():
            seeds = derive_seeds(state, row_slots, row_positions, DRAFT_STREAM, noise)
            scores = scores + sample_gumbel(seeds, target_ids, noise.float64) * is_sampled
        index, row_sum = np.arange(len(rows)), mass.sum(1)
        for rank in range(draft_topk):
            columns = scores.argmax(1)
            tokens[rows, rank], probs[rows, rank] = (
                target_ids[columns],
                mass[index, columns] / row_sum,
            )
            scores[index, columns] = -np.inf
    return torch.from_numpy(tokens), torch.from_numpy(probs)
