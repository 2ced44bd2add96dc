"""The metrics of a run. Fields are additive across runs, and every rate is derived from them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise, zip_longest
from typing import Annotated, Any

from pydantic import BaseModel, Field, computed_field

type IterationStats = Mapping[str, Any]
"""One entry of `llm.get_stats()`."""
Count = Annotated[int, Field(ge=0, lt=2**63)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def safe_divide(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


class RequestTotals(BaseModel):
    """The totals that a client can count, both in process and over HTTP."""

    completed: Count = 0
    failed: Count = 0
    total_input_tokens: Count = 0
    total_cached_tokens: Count = 0
    """The input tokens that were in the prefix cache."""
    total_output_tokens: Count = 0
    duration_s: Seconds = 0.0

    @computed_field  # type: ignore[prop-decorator]
    @property
    def output_tokens_per_s(self) -> float | None:
        """The throughput of the whole run, including prefill and the draining batch."""
        return safe_divide(self.total_output_tokens, self.duration_s)


class BenchmarkMetrics(RequestTotals):
    """The totals of one or more runs, including those from the engine's iteration stats."""

    request_s: Seconds = 0.0
    """The sum of the requests' end-to-end latencies."""

    # Counted in the decode window: see `_select_decode_window`.
    decode_tokens: Count = 0
    decode_steps: Count = 0
    decode_s: Seconds = 0.0

    steps: Count = 0
    """The steps that emitted decode tokens."""
    chosen_draft_len_sum: Count = 0
    budget_steps: Count = 0
    budget_sum: Count = 0
    request_steps: Count = 0
    """The sum of the requests' decode steps."""
    drafts: Count = 0
    """The `request_steps` that verified at least one draft token."""
    draft_tokens: Count = 0
    accepted_tokens: Count = 0
    drafted_by_position: list[Count] = []
    accepted_by_position: list[Count] = []
    preemptions: Count = 0

    @classmethod
    def from_runs(cls, runs: Sequence[BenchmarkMetrics]) -> BenchmarkMetrics:
        """Sum each field over `runs`."""
        totals: dict[str, Any] = {}
        for name in cls.model_fields:
            values = [getattr(run, name) for run in runs]
            totals[name] = _sum_columns(values) if name.endswith("by_position") else sum(values)
        return cls.model_construct(**totals)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def decode_tokens_per_s(self) -> float | None:
        return safe_divide(self.decode_tokens, self.decode_s)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def decode_step_ms(self) -> float | None:
        return safe_divide(1000 * self.decode_s, self.decode_steps)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def user_tokens_per_s(self) -> float | None:
        """The throughput of one request, including its TTFT."""
        return safe_divide(self.total_output_tokens, self.request_s)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def acceptance_length(self) -> float | None:
        """The tokens emitted per verified draft, including the bonus token."""
        return safe_divide(self.drafts + self.accepted_tokens, self.drafts)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def acceptance_by_position(self) -> list[float]:
        """The fraction of drafts whose token at each position was accepted."""
        return [count / self.drafts for count in self.accepted_by_position if self.drafts]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def match_ratio(self) -> float | None:
        """The fraction of `request_steps` that verified a draft."""
        return safe_divide(self.drafts, self.request_steps)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def mean_draft_len(self) -> float | None:
        """The mean over `steps` of the draft length that the policy chose."""
        return safe_divide(self.chosen_draft_len_sum, self.steps)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def mean_token_budget(self) -> float | None:
        """The mean over the steps that had a token budget."""
        return safe_divide(self.budget_sum, self.budget_steps)


def aggregate_iteration_stats(
    steps: Sequence[IterationStats], concurrency: int
) -> BenchmarkMetrics:
    """Sum the iteration stats of one run."""
    decode_steps = [step for step in steps if step["numEmittedTokens"]]
    spec_stats = [step["specDecodingStats"] for step in decode_steps]
    budgets = [step["tokenBudget"] for step in decode_steps if step["tokenBudget"]]
    window = _select_decode_window(steps, concurrency)
    preemptions = [step.get("numPreemptions", 0) for step in steps] or [0]
    return BenchmarkMetrics(
        decode_tokens=sum(step["numEmittedTokens"] for _, step in window),
        decode_steps=len(window),
        decode_s=sum(step["timestamp"] - previous["timestamp"] for previous, step in window),
        steps=len(decode_steps),
        chosen_draft_len_sum=sum(step["runtimeDraftLen"] for step in decode_steps),
        budget_steps=len(budgets),
        budget_sum=sum(budgets),
        drafts=sum(stats["numRequestsWithDraftTokens"] for stats in spec_stats),
        draft_tokens=sum(stats["numDraftTokens"] for stats in spec_stats),
        accepted_tokens=sum(stats["numAcceptedTokens"] for stats in spec_stats),
        drafted_by_position=_sum_columns(stats["numDraftedByPosition"] for stats in spec_stats),
        accepted_by_position=_sum_columns(stats["numAcceptedByPosition"] for stats in spec_stats),
        preemptions=preemptions[-1] - preemptions[0],
    )


def _select_decode_window(
    steps: Sequence[IterationStats], concurrency: int
) -> list[tuple[IterationStats, IterationStats]]:
    """Return (previous step, step) for each step that decodes the first `concurrency` requests.

    The window ends before the first step in which a request finishes. TensorRT-LLM's stats do not
    identify that step, so there it ends when the batch shrinks.
    """
    window = []
    for previous, step in pairwise(steps):
        num_active = step.get("numActiveRequests", concurrency)
        if num_active + step.get("numQueuedRequests", 0) < concurrency:
            break
        if step["numDecoding"] == concurrency and not step["numPrefillTokens"]:
            window.append((previous, step))
        elif window:
            break
    return window


def _sum_columns(rows: Iterable[Sequence[int]]) -> list[int]:
    return [sum(column) for column in zip_longest(*rows, fillvalue=0)]
