"""The requests of each run of a sweep. They depend on the load and the round, never on the arm."""

from __future__ import annotations

import zlib
from typing import TYPE_CHECKING

from trtllm_dyndraft.bench.acceptance import get_request_rates
from trtllm_dyndraft.bench.arrivals import generate_arrival_times
from trtllm_dyndraft.bench.data.datasets import DEFAULT_LEN, Dataset
from trtllm_dyndraft.bench.data.rows import get_file_label
from trtllm_dyndraft.bench.runner import (
    SamplingOptions,
    TokenizedRequest,
    build_request,
    draw_samples,
)
from trtllm_dyndraft.bench.sweep.plan import LoadSpec, Plan
from trtllm_dyndraft.bench.sweep.results import LoadPoint

if TYPE_CHECKING:
    from trtllm_dyndraft.llmapi.llm import LLM


class RequestFactory:
    """Assigns a data set's samples to the runs of a plan."""

    def __init__(
        self, llm: LLM, plan: Plan, dataset: Dataset, sampling: SamplingOptions, name: str | None
    ) -> None:
        self.plan, self.name = plan, name or dataset.label
        if not name and dataset.name in ("random", "sonnet"):
            self.name += f" {dataset.input_len or DEFAULT_LEN}+{dataset.output_len or DEFAULT_LEN}"
        if not name and dataset.max_turns:
            self.name += f" {dataset.max_turns} turns"
        if not name and dataset.json_schema:
            self.name += f" as {get_file_label(dataset.json_schema)}"
        self._sampling, self._seed = sampling, dataset.seed
        self._has_drafter = llm.config.speculative_config is not None
        self._samples = draw_samples(llm, dataset, plan.sample_count)

    def get_load(self, spec: LoadSpec) -> LoadPoint:
        """Return the key under which the results of `spec` are stored."""
        return LoadPoint(
            workload=", ".join(filter(None, [spec.acceptance, self.name])),
            num_requests=spec.num_requests,
            concurrency=spec.concurrency,
            request_rate=spec.request_rate,
            trace=None if spec.phase is None else f"{','.join(self.plan.trace)}; {self.name}",
            phase=spec.phase,
        )

    def build_requests(self, spec: LoadSpec, round_index: int) -> list[TokenizedRequest]:
        """Build a round's requests from the next samples, each with its own seed."""
        acceptance = spec.acceptance if self._has_drafter else None
        first_index = round_index * spec.num_requests
        return [
            build_request(
                self._samples[index % len(self._samples)],
                self._sampling,
                self._derive_seed(spec, index),
                get_request_rates(acceptance, index),
            )
            for index in range(first_index, first_index + spec.num_requests)
        ]

    def generate_arrivals(self, spec: LoadSpec, round_index: int) -> list[float]:
        seed = self._derive_seed(spec, round_index)
        return generate_arrival_times(spec.num_requests, spec.request_rate, 1, seed)

    def _derive_seed(self, spec: LoadSpec, index: int) -> int:
        return zlib.crc32(repr((self._seed, *spec, index)).encode())
