"""Synthetic acceptance: draft tokens are accepted at configured rates, whatever the logits."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trtllm_dyndraft import ops
from trtllm_dyndraft.ops.metadata import DraftTree
from trtllm_dyndraft.ops.transfer import copy_to_device
from trtllm_dyndraft.sampling.state import NewRequestData

SIBLING_ACCEPTANCE_PROBS = (0.25, 0.11, 0.07)
"""The probability that the sibling of rank 1, 2 or 3 is accepted, given that rank 0 is rejected."""


class SyntheticAcceptance:
    """Uniform samples are keyed by seed and position, so every policy sees the same ones."""

    def __init__(
        self,
        rates: Sequence[float],
        num_slots: int,
        max_depth: int,
        max_seq_len: int,
        vocab_size: int,
        device: torch.device,
    ) -> None:
        self._default_rates, self._vocab_size = rates, vocab_size
        num_ranks = 1 + len(SIBLING_ACCEPTANCE_PROBS)
        self._rank_cdf = torch.zeros(num_slots, max_depth + 1, num_ranks, device=device)
        self._uniforms = torch.zeros(num_slots, max_seq_len + max_depth + 1, device=device)

    def add_requests(self, slots: Tensor, requests: Sequence[NewRequestData], max_len: int) -> None:
        """Write the rates of `requests`, and a uniform sample for each position up to `max_len`."""
        num_depths = self._rank_cdf.shape[1]
        rates = np.zeros((len(requests), 1 + num_depths))
        uniforms = np.empty((len(requests), max_len + num_depths), np.float32)
        for index, request in enumerate(requests):
            request_rates = (request.params.synthetic_acceptance_rates or self._default_rates)[
                :num_depths
            ]
            rates[index, : 1 + len(request_rates)] = [1, *request_rates]
            rng = np.random.default_rng([request.seed % 2**64, request.sample_index])
            rng.random(dtype=np.float32, out=uniforms[index])
        # `rates` are unconditional. Their ratios are rank 0's probability given an accepted parent.
        top1 = (rates[:, 1:] / np.maximum(rates[:, :-1], 1e-30))[..., None]
        rank_cdf = top1 + (1 - top1) * np.cumsum([0, *SIBLING_ACCEPTANCE_PROBS]) * (top1 > 0)
        self._rank_cdf[slots] = copy_to_device(rank_cdf.astype(np.float32), slots.device)
        self._uniforms[slots, : uniforms.shape[1]] = copy_to_device(uniforms, slots.device)

    def replace_samples(
        self, samples: Tensor, tree: DraftTree, tokens: Tensor, parents: Tensor
    ) -> Tensor:
        """Return synthetic samples for `tree`, given all [requests, columns] candidates."""
        return ops.sample_synthetic_tokens(
            samples, tree, tokens, parents, self._rank_cdf, self._uniforms, self._vocab_size
        )
