"""`bench serve`: a load generator for any OpenAI-compatible server."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, Self

from tqdm import tqdm

from trtllm_dyndraft.bench.arrivals import send_requests
from trtllm_dyndraft.bench.client import (
    StreamedResponse,
    encode_request,
    fetch_model_name,
    open_session,
    stream_request,
)
from trtllm_dyndraft.bench.client_config import ClientConfig
from trtllm_dyndraft.bench.data.datasets import DEFAULT_NUM_PROMPTS, Dataset
from trtllm_dyndraft.bench.data.samples import Sample, generate_cache_salts
from trtllm_dyndraft.bench.metrics import safe_divide
from trtllm_dyndraft.bench.recorder import ResultRecorder
from trtllm_dyndraft.bench.report import LatencyStats
from trtllm_dyndraft.bench.request_report import RequestReport
from trtllm_dyndraft.bench.runner import SamplingOptions
from trtllm_dyndraft.bench.tables import format_number

logger = logging.getLogger(__name__)

MAX_CLIENT_CPU_UTILIZATION = 0.9


class ServingReport(RequestReport):
    kind: Literal["serve"] = "serve"
    traffic: ClientConfig
    requests_per_s: float
    goodput_requests_per_s: float | None
    """The rate of requests that completed within the SLA. None without an SLA."""
    sla_attainment: float | None
    tokens_per_iter: float | None
    """Tokens per engine step, if the server reports `avg_decoded_tokens_per_iter`."""
    chunks_per_s: float
    client_cpu_share: float
    """The client's CPU time divided by `duration_s`."""
    ttft_ms: LatencyStats | None
    tpot_ms: LatencyStats | None
    itl_ms: LatencyStats | None
    """The intervals between chunks."""
    latency_ms: LatencyStats | None

    @classmethod
    def from_responses(
        cls,
        responses: Sequence[StreamedResponse],
        config: ClientConfig,
        dataset: Dataset,
        cpu_s: float = 0.0,
    ) -> Self:
        completed = [response for response in responses if not response.error]
        last = max(responses, key=lambda response: response.end_time)
        duration_s = last.end_time - min(response.start_time for response in responses)
        num_within_sla = config.count_within_sla(completed)
        step_stats = [(r.output_tokens, r.tokens_per_iter) for r in completed if r.tokens_per_iter]
        itls_ms = [1000 * (b - a) for r in completed for a, b in pairwise(r.chunk_times)]
        # A 4xx response rejects one request. Any other final error is a failure of the server.
        has_server_failed = completed and last.error and not last.error.startswith("HTTP 4")
        return cls(
            partial_reason=f"the server failed: {last.error}" if has_server_failed else None,
            traffic=config,
            dataset=dataset,
            completed=len(completed),
            failed=len(responses) - len(completed),
            errors=Counter(response.error for response in responses if response.error),
            duration_s=duration_s,
            total_input_tokens=sum(response.input_tokens for response in completed),
            total_cached_tokens=sum(response.cached_tokens for response in completed),
            total_output_tokens=sum(response.output_tokens for response in completed),
            requests_per_s=len(completed) / duration_s,
            goodput_requests_per_s=safe_divide(num_within_sla, duration_s),
            sla_attainment=safe_divide(num_within_sla, len(responses)),
            tokens_per_iter=safe_divide(
                sum(num_tokens for num_tokens, _ in step_stats),
                sum(num_tokens / tokens_per_iter for num_tokens, tokens_per_iter in step_stats),
            ),
            chunks_per_s=sum(len(response.chunk_times) for response in responses) / duration_s,
            client_cpu_share=cpu_s / duration_s,
            ttft_ms=LatencyStats.from_values(response.ttft_ms for response in completed),
            tpot_ms=LatencyStats.from_values(r.tpot_ms for r in completed if r.tpot_ms is not None),
            itl_ms=LatencyStats.from_values(itls_ms),
            latency_ms=LatencyStats.from_values(response.latency_ms for response in completed),
        )

    def print_summary(self) -> None:
        rows = {"Tokens per engine step": format_number(self.tokens_per_iter, 2)}
        if self.sla_attainment is not None:
            rows["Goodput, requests/s"] = format_number(self.goodput_requests_per_s, 2)
            rows["Requests within the SLA"] = f"{self.sla_attainment:.1%}"
        self._print_tables(
            f"{self.traffic.model} at {self.traffic.base_url}",
            rows,
            "Completed requests",
            TTFT=self.ttft_ms,
            TPOT=self.tpot_ms,
            ITL=self.itl_ms,
            Latency=self.latency_ms,
        )


def measure_serving(
    config: ClientConfig,
    dataset: Dataset,
    sampling: SamplingOptions | None = None,
    tokenizer: Any = None,
    api_key: str | None = None,
    output_json: Path | str | None = None,
) -> ServingReport:
    """Stream every request of `dataset` from a server, and save the report to `output_json`."""
    samples = dataset.draw_samples(DEFAULT_NUM_PROMPTS, tokenizer)
    config, options = config.model_copy(), sampling or SamplingOptions()
    responses: list[StreamedResponse] = []
    start_cpu_s = 0.0

    async def send_samples() -> None:
        nonlocal start_cpu_s
        async with open_session(config.timeout, api_key) as session:
            config.model = config.model or await fetch_model_name(session, config.get_url("models"))
            model, salts = config.model, generate_cache_salts(sample.prompt for sample in samples)
            accepts_salt = True

            async def send_turn(sample: Sample, index: int) -> StreamedResponse:
                nonlocal accepts_salt
                salt = salts[index] if accepts_salt else None
                route, body = encode_request(model, sample, options, dataset.seed + index, salt)
                response = await stream_request(session, config.get_url(route), body)
                if not (salt and "cache_salt" in (response.error or "")):
                    return response
                if accepts_salt:
                    accepts_salt = False
                    logger.warning("The server rejects cache_salt, so earlier runs may cause hits")
                return await send_turn(sample, index)

            async def send(index: int) -> None:
                sample = samples[index]
                while True:
                    responses.append(response := await send_turn(sample, index))
                    progress_bar.update()
                    if response.error or not sample.later_turns:
                        return
                    sample = sample.build_next_turn("".join(response.content))

            arrivals = config.get_arrival_times(samples, dataset.seed)
            start_cpu_s = time.thread_time()
            num_requests = sum(sample.num_turns for sample in samples)
            with tqdm(total=num_requests, unit="request", disable=None) as progress_bar:
                await send_requests(send, arrivals, config.max_concurrency)

    def build_report() -> ServingReport | None:
        cpu_s = time.thread_time() - start_cpu_s
        return (
            ServingReport.from_responses(responses, config, dataset, cpu_s) if responses else None
        )

    with ResultRecorder(output_json, build_report).record() as recorder:
        asyncio.run(send_samples())
    report = recorder.result
    if report.client_cpu_share > MAX_CLIENT_CPU_UTILIZATION and report.duration_s > 1:
        logger.warning("The client saturated a CPU core, so it may have been the bottleneck")
    return report
