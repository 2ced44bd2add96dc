"""One draft length on all ranks. Ranks that differ call different collectives and deadlock."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, cast

import numpy as np

from trtllm_dyndraft.core.policy import Choice, DraftPolicy, Load, Outcome

BROADCAST_INTERVAL = 8
"""The maximum number of steps that one broadcast decides."""


class Communicator(Protocol):
    """Collectives over the ranks of one engine."""

    @property
    def rank(self) -> int: ...

    def broadcast[T](self, value: T) -> T:
        """Return rank 0's `value`."""

    def gather[T](self, value: T) -> list[T]:
        """On rank 0, return the `value` of each rank that schedules its own requests."""


@dataclass(slots=True)
class IndexedOutcome(Outcome):
    index: int = 0
    """The step's index, which is the same on all ranks."""


class BroadcastPolicy:
    """Rank 0's `policy` chooses for several steps at a time, and every rank follows it.

    Each rank calls `choose` once per step, so all reach the next broadcast in the same step. No
    rank-local state, such as a clock, a batch size or an error, decides when ranks communicate.
    """

    def __init__(self, policy: DraftPolicy, communicator: Communicator) -> None:
        self._policy, self._communicator = policy, communicator
        self._choices: deque[Choice] = deque()
        self._outcomes: list[IndexedOutcome] = []

    def choose(self, load: Load) -> Choice:
        if not self._choices:
            reports, self._outcomes = self._communicator.gather((load, self._outcomes)), []
            choices = self._choose_ahead(reports) if self._communicator.rank == 0 else []
            self._choices.extend(self._communicator.broadcast(choices))
        return self._choices.popleft()

    def observe(self, outcome: Outcome) -> None:
        self._outcomes.append(cast(IndexedOutcome, outcome))

    def _choose_ahead(self, reports: Sequence[tuple[Load, list[IndexedOutcome]]]) -> list[Choice]:
        outcomes_by_step = defaultdict(list)
        for _, outcomes in reports:
            for outcome in outcomes:
                outcomes_by_step[outcome.index].append(outcome)
        for outcomes in outcomes_by_step.values():
            if len(outcomes) == len(reports):
                self._policy.observe(_merge_outcomes(outcomes))
        load = _merge_loads([load for load, _ in reports])
        choices = [self._policy.choose(load)]
        load = replace(load, num_decoding=load.batch_size, num_prefill_tokens=0)
        # Length 0 harms a new request for as long as it runs, so it is never chosen in advance.
        while choices[-1].draft_len and len(choices) < BROADCAST_INTERVAL:
            choices.append(self._policy.choose(load))
        return choices[:1] + [choice for choice in choices[1:] if choice.draft_len]


def _merge_loads(loads: Sequence[Load]) -> Load:
    """Return the maximum load, since every rank pads to the largest batch."""
    num_decoding = max(load.num_decoding for load in loads)
    return Load(
        batch_size=max(1, *(load.batch_size for load in loads)),
        num_decoding=num_decoding,
        num_cached_tokens=max(load.num_cached_tokens for load in loads),
        num_prefill_tokens=max(load.num_prefill_tokens for load in loads),
        num_stale=num_decoding - max(load.num_decoding - load.num_stale for load in loads),
    )


def _merge_outcomes(outcomes: Sequence[Outcome]) -> Outcome:
    times_ms = [outcome.step_ms for outcome in outcomes if outcome.step_ms is not None]
    return Outcome(
        load=_merge_loads([outcome.load for outcome in outcomes]),
        choice=outcomes[0].choice,
        num_drafted=np.concatenate([outcome.num_drafted for outcome in outcomes]),
        num_accepted=np.concatenate([outcome.num_accepted for outcome in outcomes]),
        step_ms=sum(times_ms) / len(times_ms) if len(times_ms) == len(outcomes) else None,
    )
