"""The arms of a sweep: the draft length policies that it compares, and their names."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from trtllm_dyndraft.config.schedule import validate_schedule
from trtllm_dyndraft.config.speculative import AutoDraftConfig, DecodingBaseConfig

AUTO_FEATURES = ("per_request", "suffix_match", "branches")
ARM_SYNTAX = (
    "plain (no drafter loaded), off, a length (3), a range (1-5), schedule (the config's), "
    "an explicit schedule (4:4/8:2/32:1), best (the best schedule for the fixed lengths' results), "
    f"auto, auto:chain, or auto with a subset of {', '.join(AUTO_FEATURES)} "
    "(auto:branches+per_request)"
)


@dataclass(frozen=True)
class Arm:
    """One draft length policy under comparison."""

    name: str
    kind: Literal["plain", "fixed", "schedule", "best", "auto"]
    draft_len: int = 0
    schedule: Mapping[int, int] | None = None
    features: frozenset[str] | None = None
    """The `AUTO_FEATURES` that are enabled. None keeps the config's values."""

    @classmethod
    def from_draft_len(cls, draft_len: int) -> Arm:
        return cls(f"k={draft_len}" if draft_len else "off", "fixed", draft_len)

    @classmethod
    def from_schedule(cls, schedule: Mapping[int, int], prefix: str = "") -> Arm:
        schedule = validate_schedule(schedule, None)
        name = "/".join(f"{bound}:{length}" for bound, length in schedule.items())
        return cls(prefix + name, "schedule", max(schedule.values()), schedule)

    def get_auto_config(self, base: AutoDraftConfig) -> AutoDraftConfig:
        if self.features is None:
            return base
        return base.model_copy(update={name: name in self.features for name in AUTO_FEATURES})

    def build_config(self, config: DecodingBaseConfig | None) -> DecodingBaseConfig | None:
        """Return the speculative config of an engine that runs this arm alone."""
        if config is None or (self.kind != "auto" and not self.draft_len):
            return None
        if self.kind == "auto":
            auto_config = self.get_auto_config(config.auto_config)
            return config.copy_with(
                draft_len_schedule="auto", auto_config=auto_config, max_concurrency=None
            )
        return config.copy_with(
            max_draft_len=self.draft_len,
            max_total_draft_tokens=None,
            draft_len_schedule=self.schedule,
            auto_config=AutoDraftConfig(),
            max_concurrency=None,
        )


PLAIN, BEST = Arm("plain", "plain"), Arm("best", "best")


def parse_arms(text: str | None, config: DecodingBaseConfig | None) -> list[Arm]:
    """Parse a comma-separated list of arms. None selects all that `config` allows."""
    if text is None and config is not None:
        text = f"0-{config.max_draft_len or 1},{'schedule' if config.schedule else 'best'},auto"
    tokens = [token.strip().lower() for token in (text or "plain").split(",")]
    arms = {arm.name: arm for token in tokens for arm in _parse_arm(token, config)}
    if config is not None:
        return list(arms.values())
    if arms.keys() - {"plain", "off"}:
        raise ValueError(f"arms={text!r} needs a drafter: give --config a speculative_config")
    return [PLAIN]


def build_shared_config(arms: Sequence[Arm], config: DecodingBaseConfig) -> DecodingBaseConfig:
    """Return the speculative config of one engine that can run every arm."""
    max_draft_len = max(arm.draft_len for arm in arms)
    auto_arms = [arm for arm in arms if arm.kind == "auto"]
    if not auto_arms:
        return Arm.from_draft_len(max(max_draft_len, 1)).build_config(config) or config
    # Buffers are allocated at start-up, so enable every feature that any arm uses.
    auto_configs = [arm.get_auto_config(config.auto_config) for arm in auto_arms]
    features = frozenset(
        name for name in AUTO_FEATURES if any(getattr(auto, name) for auto in auto_configs)
    )
    shared_config = replace(auto_arms[0], features=features).build_config(config) or config
    return shared_config.copy_with(
        max_draft_len=max(max_draft_len, config.max_draft_len or 0) or None
    )


def _parse_arm(token: str, config: DecodingBaseConfig | None) -> Iterator[Arm]:
    if token == "off":
        yield Arm.from_draft_len(0)
    elif token in ("plain", "best", "auto"):
        yield Arm(token, token)  # type: ignore[arg-type]
    elif match := re.fullmatch(r"(?:k=)?(\d{1,2})(?:-(\d{1,2}))?", token):
        first, last = sorted((int(match[1]), int(match[2] or match[1])))
        yield from map(Arm.from_draft_len, range(first, last + 1))
    elif re.fullmatch(r"\d+:\d+(/\d+:\d+)*", token):
        yield Arm.from_schedule({int(b): int(k) for b, k in re.findall(r"(\d+):(\d+)", token)})
    elif token == "schedule":
        if config is None or config.schedule is None:
            raise ValueError("the arm 'schedule' needs a draft_len_schedule table in the config")
        yield Arm.from_schedule(config.schedule)
    else:
        kind, _, parts = token.replace("-", "_").partition(":")
        features = frozenset(parts.split("+")) - {"chain"}
        if kind != "auto" or not features <= set(AUTO_FEATURES):
            raise ValueError(f"unknown arm {token!r}: use {ARM_SYNTAX}")
        yield Arm(f"auto:{parts}", "auto", features=features)
