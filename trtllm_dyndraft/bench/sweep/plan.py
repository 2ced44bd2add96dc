"""The options of a sweep: its arms, and the loads at which each arm runs."""

from __future__ import annotations

import math
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, model_validator

from trtllm_dyndraft.bench.acceptance import ACCEPTANCE_HELP, parse_acceptance
from trtllm_dyndraft.bench.sweep.arms import ARM_SYNTAX

DEFAULT_CONCURRENCY = [1, 4, 16]


def _split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


CommaSeparated = BeforeValidator(_split_commas)


class LoadSpec(NamedTuple):
    """The parameters of one run. Exactly one of `concurrency` and `request_rate` is set."""

    acceptance: str | None
    num_requests: int
    concurrency: int | None = None
    request_rate: float | None = None
    phase: int | None = None
    """The index in `Plan.trace`, or None outside the trace."""


type Scenario = list[LoadSpec]
"""The loads that one arm runs consecutively: a single load, or all phases of the trace."""


class Plan(BaseModel):
    """Each field is a flag of `bench sweep`. A list may be given as comma-separated text."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    arms: str | None = Field(
        None, description=f"Any of: {ARM_SYNTAX}. Default: each length, a schedule and auto."
    )
    concurrency: Annotated[list[PositiveInt], CommaSeparated] = Field(
        [], description="Requests in flight. Default, without rates or a trace: 1,4,16."
    )
    request_rate: Annotated[list[Annotated[float, Field(gt=0)]], CommaSeparated] = Field(
        [], description="Poisson arrivals, in requests per second."
    )
    trace: Annotated[list[str], CommaSeparated] = Field(
        [],
        description="Consecutive phases, each CONCURRENCY:REQUESTS[:ACCEPTANCE], "
        "as in 1:4:easy,64:128:hard.",
    )
    acceptance: Annotated[list[str], CommaSeparated] = Field([], description=ACCEPTANCE_HELP)
    repeats: int = Field(3, gt=0, description="Minimum runs of each arm at each load.")
    min_requests: int = Field(1, gt=0, description="Repeat until this many requests have run.")
    waves: int = Field(1, gt=0, description="Requests per run, as a multiple of the concurrency.")
    arrival_seconds: float = Field(10, gt=0, description="Duration of the arrivals in each run.")
    drop_behind: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="Stop repeating a fixed length that is slower than the best by this fraction.",
    )
    warmup: bool = Field(True, description="Start with short runs that are not timed.")

    @model_validator(mode="after")
    def _validate_loads(self) -> Self:
        for spec in self.load_specs:
            if spec.acceptance:
                parse_acceptance(spec.acceptance)
        return self

    @property
    def scenarios(self) -> list[Scenario]:
        """One scenario per acceptance and concurrency or rate, followed by the trace."""
        has_loads = self.concurrency or self.request_rate or self.trace
        concurrencies = self.concurrency if has_loads else DEFAULT_CONCURRENCY
        specs = [LoadSpec(None, size * self.waves, concurrency=size) for size in concurrencies] + [
            LoadSpec(None, max(round(rate * self.arrival_seconds), 1), request_rate=rate)
            for rate in self.request_rate
        ]
        grid = [spec._replace(acceptance=name) for name in self.acceptance for spec in specs]
        phases = [_parse_phase(text, index) for index, text in enumerate(self.trace)]
        return [[spec] for spec in grid or specs] + ([phases] if phases else [])

    @property
    def load_specs(self) -> list[LoadSpec]:
        return [spec for scenario in self.scenarios for spec in scenario]

    @property
    def peak_load(self) -> LoadSpec:
        return max(self.load_specs, key=lambda spec: spec.concurrency or 0)

    @property
    def sample_count(self) -> int:
        """The number of samples with which no load repeats a sample across its rounds."""
        return max(
            spec.num_requests * self.count_rounds(scenario)
            for scenario in self.scenarios
            for spec in scenario
        )

    def count_rounds(self, scenario: Scenario) -> int:
        """Return how many times each arm runs `scenario`."""
        num_requests = sum(spec.num_requests for spec in scenario)
        return max(self.repeats, math.ceil(self.min_requests / num_requests))


def _parse_phase(text: str, index: int) -> LoadSpec:
    concurrency, count, acceptance = [*text.split(":", 2), "", ""][:3]
    if not (concurrency.isdecimal() and count.isdecimal() and 0 < int(concurrency) <= int(count)):
        raise ValueError(
            "a trace phase must be CONCURRENCY:REQUESTS[:ACCEPTANCE] with "
            f"0 < CONCURRENCY <= REQUESTS, got {text!r}"
        )
    return LoadSpec(acceptance or None, int(count), int(concurrency), phase=index)
