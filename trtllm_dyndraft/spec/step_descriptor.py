"""The complete description of a step's tensor sizes and kernels."""

from __future__ import annotations

from typing import NamedTuple

from trtllm_dyndraft.core.shapes import BatchDescriptor, BudgetOptions


class StepDescriptor(NamedTuple):
    """The argument that selects what a step runs, and the key of its CUDA graph."""

    shape: BatchDescriptor
    budget: BudgetOptions | None = None  # None for chains of equal length
    is_guided: bool = False  # whether a request has a grammar; `ModelRunner.launch_step` sets it

    @classmethod
    def from_shape(cls, shape: BatchDescriptor, budget: BudgetOptions | None) -> StepDescriptor:
        """Omit `budget` for a shape without `num_tokens`, whose graph all policies can share."""
        return cls(shape, budget if shape.num_tokens else None)

    @property
    def beam_width(self) -> int:
        """The number of nodes that the drafter expands per request and level."""
        return self.budget.get_beam_width(self.shape) if self.budget else 1

    @property
    def max_nodes(self) -> int:
        """The maximum number of tokens that one request verifies, its root included."""
        if self.budget is None:
            return self.shape.draft_len + 1
        return min(self.budget.max_nodes, self.shape.num_target_tokens)

    @property
    def max_emitted_tokens(self) -> int:
        """The maximum number of tokens that one request emits."""
        max_match_len = self.budget.max_match_len if self.budget else 0
        return min(max(self.shape.draft_len, max_match_len) + 1, self.max_nodes)
