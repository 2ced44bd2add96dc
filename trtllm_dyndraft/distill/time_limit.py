"""Divides `max_minutes` between corpus generation, training and evaluation."""

import time
from dataclasses import dataclass
from typing import Self

MAX_CORPUS_FRACTION = 0.5
EVALUATION_FRACTION, MAX_EVALUATION_S = 0.1, 60


@dataclass(frozen=True, slots=True)
class Deadlines:
    """The `time.monotonic()` value at which each phase ends. Infinite without a limit."""

    corpus: float
    training: float
    evaluation: float

    @classmethod
    def from_time_limit(cls, max_minutes: float) -> Self:
        """Return the deadlines of a run that starts now."""
        now, limit_s = time.monotonic(), 60 * max_minutes
        evaluation_s = min(EVALUATION_FRACTION * limit_s, MAX_EVALUATION_S)
        return cls(
            corpus=now + MAX_CORPUS_FRACTION * limit_s,
            training=now + limit_s - evaluation_s,
            evaluation=now + limit_s - evaluation_s / 2,  # leaves time for the last sample
        )
