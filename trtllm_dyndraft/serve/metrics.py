"""Keeps the iteration stats, and the Prometheus metrics made from them.

Names that start `trtllm_` are trtllm-serve's, and those that start `trtllm_dyndraft_` are ours.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from trtllm_dyndraft.serve.output_collector import OutputCollector

_BUCKETS_S = [round(0.001 * 2 ** (step / 2), 4) for step in range(39)]  # 1 ms to 9 minutes


class ServerMetrics:
    """Updated once per iteration and a few times per request, never per chunk."""

    def __init__(self, model_name: str, max_iterations: int) -> None:
        self._registry = CollectorRegistry()
        self._labels = {"model_name": model_name, "engine_type": "embedded"}
        self._iterations: deque[dict[str, Any]] = deque(maxlen=max_iterations)

        add_counter = functools.partial(self._register_series, Counter)
        add_gauge = functools.partial(self._register_series, Gauge)
        add_histogram = functools.partial(self._register_series, Histogram, buckets=_BUCKETS_S)
        add_labelled_counter = functools.partial(self._register_metric, Counter)

        self._drafted = add_counter("spec_decode_num_draft_tokens", "Draft tokens verified")
        self._accepted = add_counter("spec_decode_num_accepted_tokens", "Draft tokens accepted")
        self._acceptance_length = add_gauge(
            "spec_decode_acceptance_length", "Tokens per drafting request in the last drafting step"
        )
        self._drafted_by_position = add_labelled_counter(
            "spec_decode_drafted_tokens", "Draft tokens verified, by position", "token_position"
        )
        self._accepted_by_position = add_labelled_counter(
            "spec_decode_accepted_tokens", "Draft tokens accepted, by position", "token_position"
        )
        self._draft_len = add_gauge("dyndraft_draft_len", "The draft length of the last step")
        self._steps = add_labelled_counter("dyndraft_steps", "Steps, by draft length", "draft_len")
        self._graph_steps = add_counter(
            "dyndraft_cuda_graph_steps", "Steps that replayed a CUDA graph"
        )
        self._step_s = add_gauge("iteration_latency_seconds", "The duration of the last step")
        self._running = add_gauge("num_requests_running", "Requests that hold KV cache")
        self._waiting = add_gauge("num_requests_waiting", "Requests in the engine's queue")
        self._kv_utilization = add_gauge("kv_cache_utilization", "The fraction of KV blocks in use")
        self._kv_used = add_gauge("kv_cache_used_blocks", "KV blocks in use")
        self._kv_max = add_gauge("kv_cache_max_blocks", "Total KV blocks")
        self._prompt_tokens = add_counter(
            "prompt_tokens", "Prompt tokens of requests that have started"
        )
        self._cached_tokens = add_counter(
            "prompt_cached_tokens", "Prompt tokens that were in the prefix cache"
        )
        self._output_tokens = add_counter("generation_tokens", "Tokens generated")
        self._successes = add_labelled_counter(
            "request_success", "Finished choices", "finished_reason"
        )
        self._errors = add_labelled_counter(
            "request_error", "Requests that ended in an error", "http_code"
        )
        self._ttft_s = add_histogram(
            "time_to_first_token_seconds", "From arrival to the first token"
        )
        self._tpot_s = add_histogram(
            "time_per_output_token_seconds", "A request's mean time per token"
        )
        self._e2e_s = add_histogram("e2e_request_latency_seconds", "From arrival to the last token")

    def _register_series(self, *args: Any, **options: Any) -> Any:
        """Register a metric that has no label of its own, and return its one series."""
        return self._register_metric(*args, **options)()

    def _register_metric(
        self, metric_type: Any, name: str, description: str, *labels: str, **options: Any
    ) -> Callable[..., Any]:
        """Register a metric, and return the function from its own labels to a series."""
        metric = metric_type(
            f"trtllm_{name}",
            description,
            [*self._labels, *labels],
            registry=self._registry,
            **options,
        )
        return functools.cache(functools.partial(metric.labels, *self._labels.values()))

    def observe_iteration(self, stats: dict[str, Any]) -> None:
        self._iterations.append(stats)
        spec, kv_cache = stats["specDecodingStats"], stats["kvCacheStats"]
        if spec["numDraftTokens"]:
            self._drafted.inc(spec["numDraftTokens"])
            self._accepted.inc(spec["numAcceptedTokens"])
            self._acceptance_length.set(spec["acceptanceLength"])
        for position, count in enumerate(spec["numDraftedByPosition"]):
            self._drafted_by_position(position).inc(count)
        for position, count in enumerate(spec["numAcceptedByPosition"]):
            self._accepted_by_position(position).inc(count)
        self._draft_len.set(stats["runtimeDraftLen"])
        self._steps(stats["runtimeDraftLen"]).inc()
        self._graph_steps.inc(stats["usedCudaGraph"])
        self._step_s.set(stats["iterLatencyMS"] / 1000)
        self._output_tokens.inc(stats["numEmittedTokens"])
        self._running.set(stats["numActiveRequests"])
        self._waiting.set(stats["numQueuedRequests"])
        self._kv_utilization.set(kv_cache["usedNumBlocks"] / kv_cache["maxNumBlocks"])
        self._kv_used.set(kv_cache["usedNumBlocks"])
        self._kv_max.set(kv_cache["maxNumBlocks"])

    def observe_idle(self) -> None:
        for gauge in (self._running, self._waiting, self._kv_utilization, self._kv_used):
            gauge.set(0)

    def observe_first_token(self, collector: OutputCollector, now_s: float) -> None:
        self._prompt_tokens.inc(collector.num_prompt_tokens)
        self._ttft_s.observe(now_s - collector.arrival_s)

    def observe_cached_tokens(self, num_tokens: int) -> None:
        self._cached_tokens.inc(num_tokens)

    def observe_finish(self, collector: OutputCollector, now_s: float) -> None:
        for reason in collector.finish_reasons:
            self._successes(reason).inc()
        self._e2e_s.observe(now_s - collector.arrival_s)
        num_later_tokens = collector.num_output_tokens / collector.num_choices - 1
        if collector.first_token_s is not None and num_later_tokens > 0:
            self._tpot_s.observe((now_s - collector.first_token_s) / num_later_tokens)

    def observe_error(self, status: int) -> None:
        self._errors(status).inc()

    def take_iteration_stats(self) -> list[dict[str, Any]]:
        """Return the iterations since the last call."""
        iterations = list(self._iterations)
        self._iterations.clear()
        return iterations

    def export_prometheus_text(self) -> bytes:
        return generate_latest(self._registry)
