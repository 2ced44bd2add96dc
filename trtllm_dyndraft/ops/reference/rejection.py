"""Rejection sampling of draft chains: standard, or block verification (arXiv 2403.10444).

At a node, p is the target's distribution and q the drafter's; q is 0 at the end of a chain. The
node's weight w is 1 under the standard rule. Under block verification it is 1 at the root, and
min(1, w p(x) / q(x)) at the child x. A chain that stops at a node samples from the residual
max(w p - q, 0), whose mass is m.

    standard: accept x with probability min(1, p(x) / q(x))
    block:    accept each node independently with probability m / (m + 1 - w); stop at the deepest

A node with NaN logits ends its chain: q is 0 there, and w is 0 below it. It is therefore reached
exactly as often as the target emits its token.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trtllm_dyndraft.ops.metadata import DraftTree
from trtllm_dyndraft.ops.reference.logits_processors import (
    compute_target_scores,
    process_draft_logits,
    split_rows,
)
from trtllm_dyndraft.ops.reference.noise import derive_seeds, sample_categorical, sample_uniform
from trtllm_dyndraft.ops.reference.sampling import sample_greedy
from trtllm_dyndraft.ops.sampling_state import (
    ACCEPTANCE_STREAM,
    TARGET_STREAM,
    NoiseConfig,
    SamplingState,
)


def rejection_sample(
    logits: Tensor,
    tree: DraftTree,
    draft_logits: Sequence[Tensor],
    token_ids: Tensor | None,
    block_verification: bool,
    state: SamplingState,
    noise: NoiseConfig,
) -> tuple[Tensor, Tensor]:
    """Return the token that follows each node, and how many nodes of each chain may be accepted.

    The child of request b's node d was sampled from `draft_logits[d][b]`.
    """
    tokens = tree.tokens.numpy()
    starts, lengths = tree.group.query_start.numpy(), tree.group.query_len.numpy()
    is_sampled = state.temperature.numpy()[tree.group.slots.numpy()] > 0
    samples = sample_greedy(logits, tree, state)
    has_nan, num_usable = samples < 0, lengths.copy()
    weights = np.ones(len(starts), np.float32)

    for depth in range(lengths.max(initial=0)):
        for requests in split_rows(np.flatnonzero(is_sampled & (lengths > depth)), logits.shape[1]):
            nodes, w = starts[requests] + depth, weights[requests]
            slots, positions = tree.slots.numpy()[nodes], tree.positions.numpy()[nodes]
            p = compute_target_scores(logits, nodes, tree, state).softmax(1).numpy()
            q = np.zeros_like(p)
            inner = np.flatnonzero((lengths[requests] > depth + 1) & ~has_nan[nodes])
            if len(inner):
                scores = process_draft_logits(
                    draft_logits[depth],
                    requests[inner],
                    token_ids,
                    slots[inner],
                    positions[inner],
                    state,
                )
                index = (
                    np.s_[inner, : scores.shape[1]]
                    if token_ids is None
                    else np.ix_(inner, token_ids.numpy())
                )
                q[index] = torch.from_numpy(scores).softmax(1).numpy()
            children = tokens[nodes[inner] + 1]
            ratios = p[inner, children] / np.maximum(q[inner, children], np.finfo(q.dtype).tiny)

            residual = (w[:, None] * p - q).clip(0, 1)
            m = residual.sum(1)
            with np.errstate(divide="ignore"):
                log_residual = np.log(np.where(m[:, None] > 0, residual, p))
            seeds = derive_seeds(state, slots, positions, TARGET_STREAM, noise)
            samples[nodes] = sample_categorical(log_residual, seeds, noise.float64)
            u = sample_uniform(derive_seeds(state, slots, positions, ACCEPTANCE_STREAM, noise))
            if block_verification:
                num_usable[requests[(u * (m + (1 - w)) < m) | (depth == 0)]] = depth + 1
                weights[requests] = 0
                weights[requests[inner]] = np.minimum(w[inner] * ratios, 1)
            else:
                is_accepted = u[inner] < ratios
                samples[nodes[inner[is_accepted]]] = children[is_accepted]

    if block_verification:
        for depth in range(num_usable.max(initial=0) - 1):
            nodes = starts[is_sampled & (num_usable > depth + 1)] + depth
            samples[nodes] = tokens[nodes + 1]
    samples[has_nan] = -1
    return torch.from_numpy(samples), torch.from_numpy(num_usable)
