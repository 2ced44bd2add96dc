"""The interface between an engine and a draft-length policy, and the two static policies."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from trtllm_dyndraft.config.schedule import Schedule, get_draft_len_for_batch_size

if TYPE_CHECKING:
    import numpy as np

    from trtllm_dyndraft.core.shapes import BudgetOptions

NUM_PROB_BINS = 32
PROB_BINS_PER_OCTAVE = 4
"""Bin i holds acceptance probabilities in (2**(-(i+1)/4), 2**(-i/4)]. Smaller ones are omitted."""


@dataclass(frozen=True)
class EngineCapabilities:
    """The limits and properties that an engine declares to the auto policy."""

    min_draft_len: int
    max_draft_len: int
    max_batch_size: int
    max_num_tokens: int
    max_context_len: int
    """The longest context that the `StepTimer` supports."""
    graph_batch_sizes: list[int] | None = None
    """None for an engine without CUDA graphs, which runs any shape at its exact batch size."""
    budget: BudgetOptions | None = None
    """None for an engine that verifies only chains of equal length."""
    max_graphs: int = 256
    max_draft_steps: int | None = None
    """A draft of depth K takes min(K, `max_draft_steps`) drafter forward passes.

    None (K passes) for an autoregressive drafter, 1 for a block drafter, 0 for n-gram lookup.
    """
    drafts_one_step_ahead: bool = False
    """Each step verifies the previous step's drafts, so a new length applies one step late."""
    has_mask_tokens: bool = False
    """A chain of K draft tokens takes 2K target tokens and not K + 1, as in PARD."""
    supports_experts: bool = False
    """The target may be a mixture of experts, whose latency is concave in the token count."""
    has_ragged_overhead: bool = False
    """Attention pads drafts of unequal length, so chains can be faster than a token budget."""

    @property
    def typical_context_len(self) -> int:
        """The context length at which shapes are timed."""
        return min(self.max_context_len, 256 if self.graph_batch_sizes else 64)


@dataclass(slots=True)
class Load:
    """The batch that is about to run."""

    batch_size: int
    """All scheduled requests, prefilling ones included."""
    num_decoding: int
    """The requests that emit a token in this step."""
    num_cached_tokens: int = 0
    """The sum of the decoding requests' context lengths."""
    num_prefill_tokens: int = 0
    num_stale: int = 0
    """The decoding requests whose drafter has missed a step, on an engine that cannot catch up."""
    num_backlog_tokens: int = 0
    """Tokens that the drafter must take in before it can draft again."""


@dataclass(slots=True)
class Choice:
    """A policy's decision for one step."""

    draft_len: int
    num_tokens: int | None = None
    """A budget of verified tokens for the whole batch, each request's root token included.

    None gives every request a chain of `draft_len` tokens.
    """
    goodputs: Mapping[int, float] | None = None
    """The predicted tokens per second at each length that was considered."""
    is_probe: bool = False


@dataclass(slots=True)
class Outcome:
    """The result of one choice. With overlap scheduling it arrives after the next `choose`."""

    load: Load
    choice: Choice
    num_drafted: np.ndarray
    """[requests] Real draft tokens verified, for each request that was allowed to draft."""
    num_accepted: np.ndarray
    """[requests]"""
    step_ms: float | None = None
    acceptance_probs: np.ndarray | None = None
    """[2, draft_len + 1, NUM_PROB_BINS] With a token budget, a histogram of all candidates.

    Plane 0 counts the candidate tokens, verified or not, and plane 1 sums their acceptance
    probabilities. Row d holds the drafter's tokens at depth d, and row 0 the suffix matches.
    """


@runtime_checkable
class DraftPolicy(Protocol):
    """Selects the draft length of each step. A choice that never runs is never observed."""

    def choose(self, load: Load) -> Choice: ...

    def observe(self, outcome: Outcome) -> None:
        """Record the outcome of a choice. The default implementation ignores it."""
        return


@dataclass(frozen=True)
class FixedPolicy(DraftPolicy):
    """The same draft length for every batch."""

    draft_len: int

    def choose(self, load: Load) -> Choice:
        return Choice(self.draft_len)


@dataclass(frozen=True)
class ScheduledPolicy(DraftPolicy):
    """A draft length for each range of batch sizes."""

    schedule: Schedule

    def choose(self, load: Load) -> Choice:
        return Choice(get_draft_len_for_batch_size(self.schedule, load.batch_size))
