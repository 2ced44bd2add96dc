"""A policy that replaces a failed policy with a static schedule."""

from __future__ import annotations

import logging

from trtllm_dyndraft.config.schedule import Schedule
from trtllm_dyndraft.core.policy import Choice, DraftPolicy, Load, Outcome, ScheduledPolicy

logger = logging.getLogger(__name__)


class FallbackPolicy:
    """Follows `primary` until it raises or chooses a length outside `draft_lens`.

    From then on it follows `schedule`. It also follows `schedule` wherever that gives length 0.
    """

    def __init__(self, primary: DraftPolicy, schedule: Schedule, draft_lens: range) -> None:
        self.has_failed = False
        self._primary, self._draft_lens = primary, draft_lens
        self._fallback = ScheduledPolicy(schedule)

    def choose(self, load: Load) -> Choice:
        fallback_choice = self._fallback.choose(load)
        if self.has_failed or fallback_choice.draft_len == 0:
            return fallback_choice
        try:
            choice = self._primary.choose(load)
            if choice.draft_len not in self._draft_lens:
                raise ValueError(f"draft_len={choice.draft_len} is outside {self._draft_lens}")
        except Exception:
            self._record_failure()
            return fallback_choice
        return choice

    def observe(self, outcome: Outcome) -> None:
        if not self.has_failed and outcome.choice.draft_len in self._draft_lens:
            try:
                self._primary.observe(outcome)
            except Exception:
                self._record_failure()

    def _record_failure(self) -> None:
        self.has_failed = True
        logger.exception(
            "Auto failed. Every rank now follows draft_len_schedule=%s", self._fallback.schedule
        )
