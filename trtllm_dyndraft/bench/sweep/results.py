"""The stored results of a sweep, and queries on their cells."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, computed_field, model_validator

from trtllm_dyndraft.bench.metrics import BenchmarkMetrics, Count, IterationStats, safe_divide
from trtllm_dyndraft.bench.report import Environment, Report, StartupCost

type Metric = Literal["output_tokens_per_s", "decode_tokens_per_s", "user_tokens_per_s"]


class LoadPoint(BaseModel):
    """The workload and load level at which arms are compared."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    workload: str
    num_requests: Count
    concurrency: Count | None = None
    request_rate: PositiveFloat | None = None
    trace: str | None = None
    phase: int | None = None

    @property
    def label(self) -> str:
        return f"{self.request_rate:g}/s" if self.request_rate else str(self.concurrency)

    @property
    def metric(self) -> Metric:
        """The metric that ranks arms. At a fixed arrival rate, total throughput cannot."""
        return "user_tokens_per_s" if self.request_rate else "output_tokens_per_s"


class Timeline(BaseModel):
    """The steps of one phase of a trace."""

    seconds: list[float]
    batch_size: list[Count]
    draft_len: list[Count]

    @classmethod
    def from_steps(cls, steps: Sequence[IterationStats], start_time: float) -> Self:
        return cls(
            seconds=[round(step["timestamp"] - start_time, 4) for step in steps],
            batch_size=[step["batchSize"] for step in steps],
            draft_len=[step["runtimeDraftLen"] for step in steps],
        )

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        if not len(self.seconds) == len(self.batch_size) == len(self.draft_len):
            raise ValueError("seconds, batch_size and draft_len must have the same length")
        return self


class Cell(BaseModel):
    """One arm at one load. Run i of every arm had the same requests and seeds."""

    arm: str
    load: LoadPoint
    fixed_len: Count | None = None
    is_peer: bool = False
    """Whether another engine measured it, on different requests."""
    group_id: str = ""
    """Cells with the same `group_id` had their runs interleaved."""
    runs: list[BenchmarkMetrics] = []
    settle_steps: list[int | None] = []
    """For auto in a trace, the `count_settle_steps` of each run."""
    timeline: Timeline | None = None
    """In a trace, the steps of the latest run."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def total(self) -> BenchmarkMetrics:
        return BenchmarkMetrics.from_runs(self.runs)

    def get_speedup(self, other: Cell, metric: Metric) -> float | None:
        """Divide by `other` over the runs that both have, so that sampling noise cancels."""
        run_count = None if self.is_peer or other.is_peer else min(len(self.runs), len(other.runs))
        numerator, denominator = (
            getattr(BenchmarkMetrics.from_runs(c.runs[:run_count]), metric) for c in (self, other)
        )
        return safe_divide(numerator, denominator)


class SweepResults(Report):
    kind: Literal["sweep"] = "sweep"
    setup: Environment
    startups: dict[str, StartupCost] = Field(default_factory=dict)
    cells: list[Cell] = Field(default_factory=list)

    @model_validator(mode="after")
    def _infer_group_ids(self) -> Self:
        """Set `group_id` where a file lacks it and the arm cannot have been interleaved."""
        for cell in self.cells:
            if self.setup.engine != "embedded" or cell.arm.partition(" ")[0] in ("plain", "best"):
                cell.group_id = cell.group_id or cell.arm
        return self

    def get_if_measured(self) -> Self | None:
        """Return None while there is no cell, so that `ResultRecorder` saves nothing."""
        return self if self.cells else None

    def _find_partial_reason(self, path: Path) -> str | None:
        return None if self.cells else "no cell was measured"

    def find_cell(self, arm: str, load: LoadPoint) -> Cell | None:
        return next((cell for cell in self.cells if (cell.arm, cell.load) == (arm, load)), None)

    def group_by_load(self) -> dict[LoadPoint, list[Cell]]:
        return group_by(self.cells, lambda cell: cell.load)

    def group_by_workload(self) -> dict[str, dict[LoadPoint, list[Cell]]]:
        """Group the cells that are not part of a trace."""
        workloads = group_by((c for c in self.cells if not c.load.trace), lambda c: c.load.workload)
        return {name: group_by(cells, lambda c: c.load) for name, cells in workloads.items()}

    def group_by_trace(self) -> dict[str, dict[str, list[Cell]]]:
        """Return the phases, in order, of each trace and arm."""
        traces = group_by(self.cells, lambda cell: cell.load.trace)
        return {name: group_by(cells, lambda c: c.arm) for name, cells in traces.items() if name}

    def merge(self, other: SweepResults, source: str = "results") -> Self:
        """Add the cells of `other`, and return self. `source` names `other` in errors."""
        has_drafters = self.setup.drafter is not None and other.setup.drafter is not None
        setup = self.setup.model_dump(exclude=None if has_drafters else {"drafter", "acceptance"})
        if differing := [key for key, value in setup.items() if getattr(other.setup, key) != value]:
            raise ValueError(f"{source}: the sweeps differ in {', '.join(differing)}")
        if self.setup.drafter is None:
            self.setup = other.setup
        self.startups |= other.startups
        self.partial_reason = self.partial_reason or other.partial_reason
        default_group_id = create_group_id()
        for cell in other.cells:
            if existing := self.find_cell(cell.arm, cell.load):
                self.cells.remove(existing)
            group_id = cell.group_id or default_group_id
            self.cells.append(cell.model_copy(update={"group_id": group_id}))
        return self


def group_by[T, K](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Group `items` by `key`, in order of first appearance."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def create_group_id() -> str:
    return uuid.uuid4().hex[:8]


def merge_phases(phases: Sequence[Cell]) -> Cell:
    """Merge an arm's phases into one cell, whose run i sums run i of every phase."""
    runs_by_round = zip(*(phase.runs for phase in phases), strict=False)
    runs = [BenchmarkMetrics.from_runs(round_runs) for round_runs in runs_by_round]
    return phases[0].model_copy(update={"runs": runs})


def find_baseline(cells: Iterable[Cell]) -> Cell | None:
    """Return the arm that does not speculate."""
    by_arm = {cell.arm: cell for cell in cells}
    return by_arm.get("off") or by_arm.get("plain")


def find_fastest_cell(cells: Iterable[Cell], metric: Metric) -> Cell | None:
    """Return the fastest cell. Each pair is compared on the runs that both have."""
    best = None
    for cell in sorted(cells, key=lambda cell: -len(cell.runs)):
        if getattr(cell.total, metric) and (not best or (cell.get_speedup(best, metric) or 0) > 1):
            best = cell
    return best


def select_fixed_cells(cells: Iterable[Cell]) -> list[Cell]:
    return [cell for cell in cells if cell.fixed_len is not None]


def find_best_fixed_cell(cells: Iterable[Cell], metric: Metric) -> Cell | None:
    return find_fastest_cell(select_fixed_cells(cells), metric)
