"""Draft-length schedules: tables from a batch size, as an inclusive upper bound, to a length."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

Schedule = Mapping[int, int]

_INTEGER = TypeAdapter(int)


def get_draft_len_for_batch_size(schedule: Schedule, batch_size: int) -> int:
    """Return the draft length in a sorted `schedule`, or 0 above its last key."""
    return next(
        (draft_len for max_size, draft_len in schedule.items() if batch_size <= max_size), 0
    )


def get_reachable_draft_lens(schedule: Schedule, max_batch_size: int) -> set[int]:
    """Return the draft lengths that batch sizes 1 to `max_batch_size` select."""
    bounds = [max_size for max_size in schedule if max_size < max_batch_size]
    return {get_draft_len_for_batch_size(schedule, size) for size in (*bounds, max_batch_size)}


def expand_tier_bounds(schedule: Schedule) -> dict[int, int]:
    """Add each tier's first batch size, so that the keys are also valid as lower bounds."""
    sizes = {1, *schedule, *(max_size + 1 for max_size in schedule)}
    return {size: get_draft_len_for_batch_size(schedule, size) for size in sorted(sizes)}


def parse_schedule(table: Mapping[Any, Any]) -> dict[int, int]:
    """Convert the keys and values of `table` to integers. JSON keys are strings."""
    schedule: dict[int, int] = {}
    for key, value in table.items():
        try:
            max_size, draft_len = _INTEGER.validate_python(key), _INTEGER.validate_python(value)
        except ValidationError:
            raise ValueError(
                f"draft_len_schedule has {key!r}: {value!r}: write a batch size and a length, "
                "such as {8: 2}"
            ) from None
        if max_size in schedule:
            raise ValueError(f"draft_len_schedule has the key {max_size} twice: keep one")
        schedule[max_size] = draft_len
    return schedule


def validate_schedule(schedule: Schedule, max_draft_len: int | None) -> dict[int, int]:
    """Return the schedule sorted, or raise if it breaks one of TensorRT-LLM's rules."""
    if not schedule:
        raise ValueError("draft_len_schedule is empty: add an entry such as {8: 3}, or remove it")
    sorted_schedule = dict(sorted(schedule.items()))
    for max_size, draft_len in sorted_schedule.items():
        entry = f"draft_len_schedule[{max_size}]"
        if max_size < 1:
            raise ValueError(f"{entry}: a key is a batch size, so use 1 or more")
        if draft_len < 0:
            raise ValueError(f"{entry} is {draft_len}: use 0 to turn speculation off, or more")
        if max_draft_len is not None and draft_len > max_draft_len:
            raise ValueError(
                f"{entry} is {draft_len}, above max_draft_len={max_draft_len}: "
                "lower it, or raise max_draft_len"
            )
    max_size, draft_len = next(iter(sorted_schedule.items()))
    if max_draft_len is not None and draft_len != max_draft_len:
        raise ValueError(
            f"draft_len_schedule[{max_size}] is {draft_len}, but the smallest key must map to "
            f"max_draft_len={max_draft_len}: change either to match the other"
        )
    return sorted_schedule
