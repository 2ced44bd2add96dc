"""Imports another engine's measurements as additional arms of a sweep."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
)

from trtllm_dyndraft.bench.acceptance import NAMED_RATES
from trtllm_dyndraft.bench.data.rows import get_file_label, read_rows
from trtllm_dyndraft.bench.metrics import BenchmarkMetrics, safe_divide
from trtllm_dyndraft.bench.sweep.results import Cell, LoadPoint, SweepResults
from trtllm_dyndraft.config.base import format_validation_error

logger = logging.getLogger(__name__)

_NOMINAL_TOKENS = 1_000_000
_TokenRate = Annotated[float, Field(gt=1e-9, lt=1e12)]


class PeerRow(BaseModel):
    """One measurement. Either `workload`, or the lengths and `rates`, identify its workload."""

    model_config = ConfigDict(allow_inf_nan=False)

    concurrency: PositiveInt
    tokens_per_s: _TokenRate
    decode_tokens_per_s: _TokenRate | None = None
    k: NonNegativeInt
    table: list[list[int]] | None = None
    """The peer's own schedule, if it ran one."""
    workload: str | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    rates: list[float] = []

    @property
    def arm(self) -> str:
        return "table" if self.table else f"k={self.k}" if self.k else "off"

    def matches_load(self, load: LoadPoint) -> bool:
        if load.trace or load.concurrency != self.concurrency:
            return False
        if self.workload:
            return self.workload.casefold().split() == load.workload.casefold().split()
        acceptance, _, dataset_label = load.workload.rpartition(", ")
        named_rates = NAMED_RATES.get(acceptance, [])[: len(self.rates)]
        return (
            dataset_label == f"random {self.prompt_tokens}+{self.output_tokens}"
            and len(named_rates) == len(self.rates)
            and np.allclose(named_rates, self.rates, atol=0.006)
        )

    def to_metrics(self) -> BenchmarkMetrics:
        """Return the metrics of a run of `_NOMINAL_TOKENS` at this row's throughputs."""
        return BenchmarkMetrics(
            total_output_tokens=_NOMINAL_TOKENS,
            duration_s=_NOMINAL_TOKENS / self.tokens_per_s,
            decode_tokens=_NOMINAL_TOKENS if self.decode_tokens_per_s else 0,
            decode_s=safe_divide(_NOMINAL_TOKENS, self.decode_tokens_per_s) or 0.0,
        )


def add_peer(results: SweepResults, path: Path) -> None:
    """Add a file's rows as arms named after it. Each row with a concurrency is one run."""
    loads, match_counts = list(results.group_by_load()), []
    for row in read_rows(path, ["concurrency"]):
        if reason := row.get("partial_reason"):
            results.partial_reason = f"{path}: {reason}"
        if "concurrency" not in row:
            continue
        try:
            peer = PeerRow(**{name: value for name, value in row.items() if value != ""})
        except ValidationError as error:
            raise row.make_error(format_validation_error(error)) from None
        arm = f"{get_file_label(path)} {peer.arm}"
        matching_loads = list(filter(peer.matches_load, loads))
        match_counts.append(len(matching_loads))
        for load in matching_loads:
            if not (cell := results.find_cell(arm, load)):
                results.cells.append(cell := Cell(arm=arm, load=load, is_peer=True))
            cell.runs.append(peer.to_metrics())
    if not match_counts:
        raise ValueError(f"{path} has no measurement: no row has a concurrency")
    if unmatched_count := match_counts.count(0):
        logger.warning("%d rows of %s match no load of the sweep", unmatched_count, path)
