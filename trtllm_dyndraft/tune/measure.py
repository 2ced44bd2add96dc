"""Measures the inputs of `tune`: step latencies, acceptance rates and prefill latency."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, cycle, islice
from operator import truediv
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from trtllm_dyndraft.bench.acceptance import apply_synthetic_acceptance
from trtllm_dyndraft.bench.data.datasets import Dataset
from trtllm_dyndraft.bench.data.samples import encode_prompt
from trtllm_dyndraft.bench.metrics import BenchmarkMetrics
from trtllm_dyndraft.bench.preflight import validate_inputs
from trtllm_dyndraft.bench.recorder import ResultRecorder
from trtllm_dyndraft.bench.report import Environment
from trtllm_dyndraft.bench.runner import (
    SamplingOptions,
    build_requests,
    count_turns,
    draw_samples,
    load_llm,
    run_requests,
)
from trtllm_dyndraft.config.speculative import AutoDraftConfig
from trtllm_dyndraft.core.auto.policy import AutoPolicy
from trtllm_dyndraft.core.auto.profile import Profile
from trtllm_dyndraft.tune.constraints import TuningConstraints
from trtllm_dyndraft.tune.context import (
    clip_batch_sizes,
    get_batch_sizes,
    require_drafter,
    resolve_max_batch_size,
)
from trtllm_dyndraft.tune.hardware import detect_hardware, parse_hardware
from trtllm_dyndraft.tune.measurements import Measurements, compute_mean_rates

if TYPE_CHECKING:
    from trtllm_dyndraft.llmapi.llm import LLM

NUM_PROMPTS = 64
DEFAULT_GPU_BATCH_SIZE, DEFAULT_CPU_BATCH_SIZE = 256, 32
LATENCY_RUN_OUTPUT_LEN = 96
"""The output tokens per request in the runs that update the step latencies."""
PREFILL_TOKENS = 8192


def run_measurements(
    model: str,
    args: Mapping[str, Any],
    constraints: TuningConstraints,
    dataset: Dataset,
    sampling: SamplingOptions,
    acceptance: str | None = None,
    output_json: Path | None = None,
    print_partial: Callable[[Measurements], object] = Measurements.print_summary,
) -> Measurements:
    """Load the model under chain-only auto, and run batches of up to `max_batch_size` requests.

    The result is saved to `output_json`. If it is partial, `print_partial` also receives it.
    """
    args = apply_synthetic_acceptance(args, acceptance)
    spec_config = require_drafter(args)
    assumed_rates = (
        compute_mean_rates(acceptance) if acceptance else spec_config.synthetic_acceptance_rates
    )
    if not assumed_rates and dataset.name in ("random", "burstgpt"):
        raise ValueError(
            "random tokens say nothing about acceptance: give your prompts with --dataset-path, "
            "or assume rates with --acceptance"
        )
    if constraints.hardware:
        parse_hardware(constraints.hardware)  # Fail before the measurement, not after.
    dataset = dataset.model_copy(update=constraints.model_dump(include={"input_len", "output_len"}))
    validate_inputs(model, args, dataset, sampling, NUM_PROMPTS)
    is_cpu = detect_hardware(device=args.get("device")).is_cpu
    default_batch_size = DEFAULT_CPU_BATCH_SIZE if is_cpu else DEFAULT_GPU_BATCH_SIZE
    args["max_batch_size"] = max_batch_size = resolve_max_batch_size(
        args, constraints, default_batch_size
    )
    if args.get("cuda_graph_config", {}) is not None:
        sizes = get_batch_sizes(args, max_batch_size)
        args["cuda_graph_config"] = {"batch_sizes": sizes, "enable_padding": True}
    # The base config's limit might not hold the batch at the longest draft.
    num_decode_tokens = max_batch_size * (1 + (spec_config.max_draft_len or 1))
    args["max_num_tokens"] = max(args.get("max_num_tokens") or PREFILL_TOKENS, num_decode_tokens)

    with tempfile.TemporaryDirectory() as directory:
        profile_path = Path(directory, "profile.json")
        auto_config = AutoDraftConfig(
            per_request=False, suffix_match=False, branches=False, save_profile=profile_path
        )
        args["speculative_config"] = spec_config.copy_with(
            draft_len_schedule="auto", auto_config=auto_config, max_concurrency=None
        )
        session: _MeasurementSession | None = None
        recorder = ResultRecorder(
            output_json,
            lambda: session.build_measurements(profile_path) if session else None,
            print_partial,
        )
        with recorder.record(), load_llm(model, args) as llm:
            session = _MeasurementSession(llm, dataset, sampling, acceptance, assumed_rates)
            if not assumed_rates:
                session.measure_acceptance()
            session.measure_step_latencies(max_batch_size)
            session.measure_prefill()
        if not (profile_path.exists() or session.startup_profile):
            raise ValueError("the engine saved no profile of its step times")
    return recorder.result


class _MeasurementSession:
    """The runs that `run_measurements` makes on a loaded engine."""

    def __init__(
        self,
        llm: LLM,
        dataset: Dataset,
        sampling: SamplingOptions,
        acceptance: str | None,
        assumed_rates: Sequence[float] | None,
    ) -> None:
        self.llm, self.sampling, self.acceptance = llm, sampling, acceptance
        self.samples, self.seed = draw_samples(llm, dataset, NUM_PROMPTS), dataset.seed
        self.runs: list[BenchmarkMetrics] = []
        self.input_len = round(fmean(len(encode_prompt(s.prompt, None)) for s in self.samples))
        self.output_len = round(fmean(sample.output_len for sample in self.samples))
        self.environment, self.assumed_rates = Environment.from_llm(llm), assumed_rates
        self.prefill_token_ms: float | None = None
        policy = llm.policy if llm.capabilities.can_switch_policy else None
        self.auto_policy = policy if isinstance(policy, AutoPolicy) else None
        # The fallback for an engine that shuts down under a fixed length without saving a profile.
        self.startup_profile = self.auto_policy.build_profile() if self.auto_policy else None

    def build_measurements(self, profile_path: Path) -> Measurements | None:
        """Return what has been measured. The engine writes `profile_path` when it shuts down."""
        profile = Profile.load(profile_path) if profile_path.exists() else self.startup_profile
        if profile is None:
            return None
        return Measurements(
            profile=profile,
            setup=self.environment,
            prefill_token_ms=self.prefill_token_ms,
            input_len=self.input_len,
            output_len=self.output_len,
        ).copy_with_rates(self._get_acceptance_rates())

    def _get_acceptance_rates(self) -> Sequence[float]:
        """Without `assumed_rates`, the first of `runs` is that of `measure_acceptance`."""
        if self.assumed_rates or not self.runs:
            return self.assumed_rates or []
        if self.auto_policy:
            # Every step ran at `max_draft_len`, so an undrafted position is a lookup miss.
            metrics = self.runs[0]
            return [n / metrics.request_steps for n in metrics.accepted_by_position] or [0.0]
        total = BenchmarkMetrics.from_runs(self.runs)
        position_rates = map(truediv, total.accepted_by_position, total.drafted_by_position)
        return list(accumulate(position_rates, min)) or [0.0]

    def measure_acceptance(self) -> None:
        """Run every prompt, at `max_draft_len` if the engine can switch policies."""
        if auto := self.auto_policy:
            self.llm.set_draft_policy(auto.capabilities.max_draft_len)
        metrics = self._run_batch("acceptance", len(self.samples))
        self.output_len = round(metrics.total_output_tokens / metrics.completed)
        if auto:
            self.llm.set_draft_policy(auto)

    def measure_step_latencies(self, max_batch_size: int) -> None:
        sizes = (4**power for power in range(max_batch_size.bit_length()))
        for size in clip_batch_sizes(sizes, max_batch_size):
            self._run_batch(f"batch of {size}", size, LATENCY_RUN_OUTPUT_LEN)

    def measure_prefill(self) -> None:
        count = min(-(-PREFILL_TOKENS // self.input_len), len(self.samples))
        metrics = self._run_batch("prefill", count, 1)
        num_prefilled = metrics.total_input_tokens - metrics.total_cached_tokens
        self.prefill_token_ms = 1000 * metrics.duration_s / num_prefilled

    def _run_batch(self, title: str, size: int, max_tokens: int = sys.maxsize) -> BenchmarkMetrics:
        samples = [
            replace(sample, output_len=min(sample.output_len, max_tokens))
            for sample in islice(cycle(self.samples), size)
        ]
        requests = build_requests(samples, self.sampling, self.seed, self.acceptance)
        with tqdm(total=count_turns(requests), desc=title, unit="request", disable=None) as bar:
            run = run_requests(self.llm, requests, on_result=lambda _: bar.update())
        self.runs.append(run.raise_for_errors().metrics)
        return self.runs[-1]
