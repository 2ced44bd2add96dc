"""`bench throughput` and `bench latency`: one engine, as configured, through the LLM API."""

from __future__ import annotations

import logging
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel
from tqdm import tqdm

from trtllm_dyndraft.bench.data.datasets import DEFAULT_NUM_PROMPTS, Dataset
from trtllm_dyndraft.bench.metrics import BenchmarkMetrics
from trtllm_dyndraft.bench.recorder import ResultRecorder
from trtllm_dyndraft.bench.report import Environment, LatencyStats
from trtllm_dyndraft.bench.request_report import RequestReport
from trtllm_dyndraft.bench.runner import (
    RequestResult,
    RunResult,
    SamplingOptions,
    TokenizedRequest,
    build_requests,
    count_turns,
    draw_samples,
    run_requests,
    summarize_run,
)
from trtllm_dyndraft.bench.tables import format_number, print_text

if TYPE_CHECKING:
    from trtllm_dyndraft.llmapi.llm import LLM

logger = logging.getLogger(__name__)


class GeneratedText(BaseModel):
    prompt: str
    output: str


class OfflineReport(BenchmarkMetrics, RequestReport):
    setup: Environment

    def _format_engine_rows(self) -> dict[str, str]:
        rows = {"Output tokens/s, decode only": format_number(self.decode_tokens_per_s)}
        if self.setup.drafter:
            rows |= {
                "Acceptance length": format_number(self.acceptance_length, 3),
                "Acceptance by position": " ".join(f"{r:.2f}" for r in self.acceptance_by_position),
                "Match ratio": format_number(self.match_ratio, 3),
                "Mean draft length": format_number(self.mean_draft_len, 2),
            }
        return rows


class ThroughputReport(OfflineReport):
    kind: Literal["throughput"] = "throughput"
    max_concurrency: int | None
    outputs: list[GeneratedText]

    def print_summary(self) -> None:
        for text in self.outputs:
            print_text(text.prompt, "dim")
            print_text(text.output + "\n")
        self._print_tables(str(self.setup), self._format_engine_rows())


class LatencyReport(OfflineReport):
    kind: Literal["latency"] = "latency"
    batch_size: int
    latencies_ms: list[float]
    latency_ms: LatencyStats | None

    def print_summary(self) -> None:
        title = f"A batch of {self.batch_size}, {len(self.latencies_ms)} times"
        rows = self._format_engine_rows()
        self._print_tables(str(self.setup), rows, title, Latency=self.latency_ms)


def measure_throughput(
    llm: LLM,
    dataset: Dataset,
    sampling: SamplingOptions,
    max_concurrency: int | None = None,
    acceptance: str | None = None,
    keep_outputs: bool = False,
    output_json: Path | str | None = None,
) -> ThroughputReport:
    """Run every request of `dataset` once, and save the report to `output_json`."""
    requests = _draw_requests(llm, dataset, sampling, acceptance)
    concurrency = min(max_concurrency or len(requests), len(requests))
    decode = str if llm.tokenizer is None else llm.tokenizer.decode
    finished_results: list[RequestResult] = []
    complete_run: RunResult | None = None

    def collect_result(result: RequestResult) -> None:
        finished_results.append(result)
        progress_bar.update()

    def build_report() -> ThroughputReport | None:
        if not finished_results:
            return None
        run = complete_run or summarize_run(llm, finished_results, concurrency)
        return ThroughputReport(
            **run.metrics.model_dump(),
            setup=Environment.from_llm(llm),
            dataset=dataset,
            max_concurrency=max_concurrency,
            errors=Counter(result.error for result in run.results if result.error),
            outputs=[
                GeneratedText(prompt=decode(result.prompt), output=decode(result.token_ids))
                for result in run.results
                if keep_outputs and not result.error
            ],
        )

    with (
        ResultRecorder(output_json, build_report).record() as recorder,
        tqdm(total=count_turns(requests), unit="request", disable=None) as progress_bar,
    ):
        complete_run = run_requests(llm, requests, concurrency, on_result=collect_result)
    return recorder.result


def measure_latency(
    llm: LLM,
    dataset: Dataset,
    sampling: SamplingOptions,
    batch_size: int = 1,
    num_iters: int = 10,
    num_iters_warmup: int = 1,
    acceptance: str | None = None,
    output_json: Path | str | None = None,
) -> LatencyReport:
    """Run one batch repeatedly, with new seeds each time, and save the report to `output_json`."""
    if dataset.num_prompts:
        logger.warning("--num-prompts does not apply to bench latency: use --batch-size")
    dataset = dataset.model_copy(update={"num_prompts": batch_size})
    batch = _draw_requests(llm, dataset, sampling, acceptance)
    runs: list[BenchmarkMetrics] = []

    def build_report() -> LatencyReport | None:
        if not (timed_runs := runs[num_iters_warmup:]):
            return None
        latencies_ms = [1000 * run.duration_s for run in timed_runs]
        return LatencyReport(
            **BenchmarkMetrics.from_runs(timed_runs).model_dump(),
            setup=Environment.from_llm(llm),
            dataset=dataset,
            batch_size=batch_size,
            latencies_ms=latencies_ms,
            latency_ms=LatencyStats.from_values(latencies_ms),
        )

    with ResultRecorder(output_json, build_report).record() as recorder:
        for _ in tqdm(range(num_iters_warmup + num_iters), unit="batch", disable=None):
            runs.append(run_requests(llm, batch).raise_for_errors().metrics)
            for _, params, _ in batch:
                params.seed = (params.seed or 0) + batch_size
    return recorder.result


def _draw_requests(
    llm: LLM, dataset: Dataset, sampling: SamplingOptions, acceptance: str | None
) -> list[TokenizedRequest]:
    acceptance = acceptance if llm.config.speculative_config else None
    return build_requests(
        draw_samples(llm, dataset, DEFAULT_NUM_PROMPTS), sampling, dataset.seed, acceptance
    )
