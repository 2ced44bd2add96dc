"""Pins a request to a rank under attention data parallelism."""

from dataclasses import dataclass


@dataclass
class SchedulingParams:
    attention_dp_rank: int | None = None
    attention_dp_relax: bool | None = None
