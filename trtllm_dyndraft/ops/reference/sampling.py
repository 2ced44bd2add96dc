"""Samples from the target's distribution p, which `logits_processors` defines."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from trtllm_dyndraft.ops.metadata import DraftTree
from trtllm_dyndraft.ops.reference.logits_processors import (
    compute_target_scores,
    compute_truncated_logits,
    get_inv_temperatures,
    process_target_logits,
    split_rows,
)
from trtllm_dyndraft.ops.reference.noise import derive_seeds, sample_categorical
from trtllm_dyndraft.ops.sampling_state import (
    COUNT_INCREMENT,
    TARGET_STREAM,
    NoiseConfig,
    SamplingState,
)


def sample_target_tokens(
    logits: Tensor, tree: DraftTree, state: SamplingState, noise: NoiseConfig
) -> Tensor:
    """Return the token that follows each row of [nodes, vocab_size] `logits`, or -1 for a NaN.

    The result at a padding node is undefined.
    """
    slots, positions = tree.slots.numpy(), tree.positions.numpy()
    samples = sample_greedy(logits, tree, state)
    is_sampled = (state.temperature.numpy()[slots] > 0) & (tree.cache_index.numpy() >= 0)
    for nodes in split_rows(np.flatnonzero(is_sampled & (samples >= 0)), logits.shape[1]):
        x = compute_truncated_logits(logits, nodes, tree, state)
        x *= get_inv_temperatures(slots[nodes], state)
        seeds = derive_seeds(state, slots[nodes], positions[nodes], TARGET_STREAM, noise)
        samples[nodes] = sample_categorical(x, seeds, noise.float64)
    return torch.from_numpy(samples)


def compute_target_logprobs(
    logits: Tensor, tree: DraftTree, state: SamplingState, nodes: slice
) -> Tensor:
    """Return log p at `nodes`. A greedy request's is taken at temperature 1."""
    chunks = split_rows(np.arange(len(logits))[nodes], logits.shape[1])
    return torch.cat(
        [compute_target_scores(logits, chunk, tree, state).log_softmax(1) for chunk in chunks]
    )


def update_token_history(emitted_tokens: Tensor, slots: Tensor, state: SamplingState) -> None:
    """Add [requests, width] `emitted_tokens`, padded with -1, to `seq_lens` and `token_history`."""
    request, column = np.nonzero(emitted_tokens.numpy() >= 0)
    token_slots, tokens = slots.numpy()[request], emitted_tokens.numpy()[request, column]
    np.add.at(state.seq_lens.numpy(), token_slots, 1)
    has_history = state.has_logits_processors.numpy()[token_slots] > 0
    np.add.at(
        state.token_history.numpy(),
        (token_slots[has_history], tokens[has_history]),
        COUNT_INCREMENT,
    )


def sample_greedy(logits: Tensor, tree: DraftTree, state: SamplingState) -> np.ndarray:
    """Return each node's argmax, or -1 for a NaN. Only greedy requests' logits are processed."""
    slots, samples = tree.slots.numpy(), np.empty(len(logits), np.int64)
    for nodes in split_rows(np.arange(len(logits)), logits.shape[1]):
        raw_logits = logits[nodes[0] : nodes[-1] + 1].float().numpy()
        argmax = raw_logits.argmax(1)  # NumPy's argmax is the first NaN, if there is one.
        samples[nodes] = np.where(np.isnan(raw_logits[np.arange(len(nodes)), argmax]), -1, argmax)
    is_greedy = (state.temperature.numpy()[slots] == 0) & (samples >= 0)
    has_processors = state.has_logits_processors.numpy()[slots] > 0
    for nodes in split_rows(np.flatnonzero(is_greedy & has_processors), logits.shape[1]):
        samples[nodes] = process_target_logits(logits, nodes, tree, state).argmax(1)
    return samples
