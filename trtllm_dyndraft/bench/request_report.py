"""The base class of the reports of `bench throughput`, `latency` and `serve`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from trtllm_dyndraft.bench.data.datasets import Dataset
from trtllm_dyndraft.bench.metrics import RequestTotals, safe_divide
from trtllm_dyndraft.bench.report import LatencyStats, Report
from trtllm_dyndraft.bench.result_file import has_content
from trtllm_dyndraft.bench.tables import format_number, print_partial_notice, print_table

MAX_ERRORS_SHOWN = 10


class RequestReport(RequestTotals, Report):
    """The result of sending one data set's requests, each of which completed or failed."""

    dataset: Dataset
    errors: dict[str, int] = Field(default_factory=dict)
    """The number of failed requests for each error message."""

    @model_validator(mode="after")
    def _mark_total_failure(self) -> Self:
        if not self.completed and not self.partial_reason:
            self.partial_reason = f"no request completed, and {self.failed} failed"
        return self

    def _find_partial_reason(self, path: Path) -> str | None:
        """Let a result with failures replace only one whose failure rate is at least as high."""
        if not self.failed or not has_content(path):
            return None
        with suppress(ValueError):
            existing = self.load(path)
            if existing.failed * self.completed >= self.failed * existing.completed:
                return None
        return f"{self.failed} of {self.failed + self.completed} requests failed"

    def _print_tables(
        self,
        title: str,
        extra_rows: Mapping[str, str],
        latency_title: str = "",
        **latencies: LatencyStats | None,
    ) -> None:
        """Print the totals with `extra_rows`, then any `latencies` and errors."""
        print_partial_notice(self)
        rows = {
            "Requests completed": format_number(self.completed),
            "Requests failed": format_number(self.failed),
            "Input tokens": format_number(self.total_input_tokens),
            "Cached input tokens": format_number(self.total_cached_tokens),
            "Output tokens": format_number(self.total_output_tokens),
            "Seconds": format_number(self.duration_s, 2),
            "Requests/s": format_number(safe_divide(self.completed, self.duration_s), 2),
            "Output tokens/s": format_number(self.output_tokens_per_s),
            **extra_rows,
        }
        print_table(title, [self.dataset.label, ""], rows.items())
        latency_rows = [
            [name, *(format_number(value, 2) for _, value in stats)]
            for name, stats in latencies.items()
            if stats
        ]
        print_table(latency_title, ["ms", "Mean", "Median", "p90", "p99"], latency_rows)
        errors = Counter(self.errors).most_common(MAX_ERRORS_SHOWN)
        print_table("Failed requests", ["Error", "Count"], ([e, str(n)] for e, n in errors))
