"""Samples draft tokens and verifies them, so that the output has the target's distribution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from trtllm_dyndraft import ops
from trtllm_dyndraft.ops.metadata import DraftTree
from trtllm_dyndraft.ops.sampling_state import NoiseConfig
from trtllm_dyndraft.sampling.logprobs import (
    NodeLogprobs,
    compute_acceptance_ratios,
    compute_node_logprobs,
)
from trtllm_dyndraft.sampling.state import NewRequestData, SamplingStateTable


class Sampler:
    """A step calls these methods in order of definition. None of them waits for the device.

    With `method="match"`, the drafter and the target add the same Gumbel noise, keyed by seed and
    position, so the output does not depend on the draft. With "standard" and "block", drafts are
    chains, and whether a token is verified must not depend on that token.
    """

    def __init__(
        self,
        num_slots: int,
        vocab_size: int,
        device: torch.device | str,
        method: Literal["match", "standard", "block"] = "match",
        float64_noise: bool = False,
    ) -> None:
        self.method = method
        self._noise = NoiseConfig(per_step=method != "match", float64=float64_noise)
        self._table = SamplingStateTable(num_slots, vocab_size, torch.device(device))
        self._state = self._table.state

    def add_requests(self, requests: Sequence[NewRequestData]) -> None:
        self._table.add_requests(requests)

    def sample_draft_tokens(
        self,
        logits: Tensor,
        token_ids: Tensor | None,
        slots: Tensor,
        positions: Tensor,
        draft_topk: int,
    ) -> tuple[Tensor, Tensor]:
        """Return [rows, draft_topk] distinct tokens in rank order, and their draft probabilities.

        `token_ids` maps the columns of `logits` to the target's vocabulary. `positions` are the
        target's positions of the input tokens.
        """
        return ops.sample_draft_tokens(
            logits, token_ids, slots, positions, draft_topk, self._state, self._noise
        )

    def verify_draft_tokens(
        self,
        logits: Tensor,
        tree: DraftTree,
        draft_logits: Sequence[Tensor] | None = None,
        token_ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the `samples` and `num_usable` that `ops.verify_tree` takes.

        `samples` is [nodes]: the token that follows each node, or -1 for NaN logits. `num_usable`
        is [requests]: how many leading nodes of each tree may be accepted.
        """
        if self.method == "match" or not draft_logits:
            # Without `draft_logits` q is one-hot, and both rejection rules reduce to equality.
            samples = ops.sample_target_tokens(logits, tree, self._state, self._noise)
            return samples, tree.group.query_len
        return ops.rejection_sample(
            logits, tree, draft_logits, token_ids, self.method == "block", self._state, self._noise
        )

    def compute_logprobs(
        self, logits: Tensor, tree: DraftTree, samples: Tensor, top_n: int
    ) -> NodeLogprobs:
        return compute_node_logprobs(logits, tree, samples, top_n, self._table)

    def compute_expected_acceptance(
        self, logits: Tensor, tree: DraftTree, draft_probs: Tensor
    ) -> Tensor:
        return compute_acceptance_ratios(logits, tree, draft_probs, self._state)

    def update_token_history(self, slots: Tensor, emitted_tokens: Tensor) -> None:
        """Record a step's [requests, max_depth + 1] `emitted_tokens`, padded with -1."""
        ops.update_token_history(emitted_tokens, slots, self._state)
