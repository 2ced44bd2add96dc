"""Interleaves the arms of a plan on one loaded engine, and saves the results after each run."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tqdm import tqdm

from trtllm_dyndraft.bench.data.datasets import Dataset
from trtllm_dyndraft.bench.recorder import ResultRecorder
from trtllm_dyndraft.bench.report import Environment, StartupCost
from trtllm_dyndraft.bench.runner import SamplingOptions, run_requests
from trtllm_dyndraft.bench.sweep.arms import BEST, PLAIN, Arm, parse_arms
from trtllm_dyndraft.bench.sweep.best_schedule import find_best_schedule
from trtllm_dyndraft.bench.sweep.convergence import count_settle_steps
from trtllm_dyndraft.bench.sweep.plan import LoadSpec, Plan, Scenario
from trtllm_dyndraft.bench.sweep.request_factory import RequestFactory
from trtllm_dyndraft.bench.sweep.results import (
    Cell,
    SweepResults,
    Timeline,
    create_group_id,
    find_best_fixed_cell,
)
from trtllm_dyndraft.bench.sweep.tables import print_sweep
from trtllm_dyndraft.core.auto.policy import AutoPolicy

if TYPE_CHECKING:
    from trtllm_dyndraft.core.policy import DraftPolicy
    from trtllm_dyndraft.llmapi.llm import LLM

logger = logging.getLogger(__name__)

WARMUP_CONCURRENCY, WARMUP_TOKENS = 8, 32


class Sweep:
    """Runs plans on a loaded LLM. `results` accumulates, and each arm's policy keeps its state.

    sweep = Sweep(llm, "sweep.json")
    sweep.run(Plan(arms="0-5,auto", concurrency=[1, 16]), Dataset(dataset_path="prompts.jsonl"))

    Each `run` that completes replaces `output_json`. In a `with` block, only the block's end does.
    To continue a sweep on another engine, pass its recorder as `output_json`, and its `results`.
    """

    def __init__(
        self,
        llm: LLM,
        output_json: ResultRecorder[SweepResults] | Path | str | None = None,
        results: SweepResults | None = None,
    ) -> None:
        self.llm, self._exit_stack = llm, ExitStack()
        self.results = results or SweepResults(setup=Environment.from_llm(llm))
        if self.results.setup.drafter is None:
            self.results.setup = Environment.from_llm(llm)
        self._recorder = (
            output_json
            if isinstance(output_json, ResultRecorder)
            else ResultRecorder(output_json, self.results.get_if_measured, print_sweep)
        )
        self._spec_config = llm.config.speculative_config
        self._policies: dict[str, DraftPolicy] = {}
        self._completed_warmups: set[object] = set()
        can_switch = llm.capabilities.can_switch_policy
        if self._spec_config and can_switch and isinstance(llm.policy, AutoPolicy):
            self._policies[repr(self._spec_config.auto_config)] = llm.policy

    def __enter__(self) -> Self:
        self._exit_stack.enter_context(self._recorder.record())
        return self

    def __exit__(self, *exception: Any) -> None:
        self._exit_stack.__exit__(*exception)

    def run(
        self,
        plan: Plan,
        dataset: Dataset | None = None,
        sampling: SamplingOptions | None = None,
        name: str | None = None,
        arms: Sequence[Arm] | None = None,
    ) -> SweepResults:
        """Measure `plan`. `name` labels the workload, and `arms` overrides `plan.arms`."""
        if arms is None:
            arms = parse_arms(plan.arms, self._spec_config)
            if self._spec_config and (PLAIN in arms or not self.llm.capabilities.can_switch_policy):
                raise ValueError(f"arms={plan.arms!r} needs one engine per arm: use sweep_model")
        self._validate_plan(plan)
        factory = RequestFactory(
            self.llm, plan, dataset or Dataset(), sampling or SamplingOptions(), name
        )
        grid = [scenario for scenario in plan.scenarios if scenario[0].phase is None]
        with self._recorder.record():
            # The grid and the trace each get their own `best` schedule.
            for scenarios in filter(None, [grid, plan.scenarios[len(grid) :]]):
                self._run_scenarios([arm for arm in arms if arm != BEST], scenarios, factory)
                loads = [factory.get_load(spec) for scenario in scenarios for spec in scenario]
                if BEST in arms and any(load.concurrency for load in loads):
                    best_arm = find_best_schedule(self.results, loads)
                    self._run_scenarios([best_arm], scenarios, factory)
        return self.results

    def _validate_plan(self, plan: Plan) -> None:
        is_real = self._spec_config and self._spec_config.rejection_sample_method != "synthetic"
        if is_real and any(spec.acceptance for spec in plan.load_specs):
            raise ValueError('synthetic acceptance needs rejection_sample_method="synthetic"')
        concurrency, limit = plan.peak_load.concurrency or 0, self.llm.config.max_batch_size
        if concurrency > limit and self.llm.capabilities.has_validated_config:
            logger.warning("concurrency=%d exceeds max_batch_size=%d", concurrency, limit)

    def _run_scenarios(
        self, arms: Sequence[Arm], scenarios: list[Scenario], factory: RequestFactory
    ) -> None:
        plan, group_id = factory.plan, create_group_id()
        run_count = len(arms) * sum(map(plan.count_rounds, scenarios))
        with tqdm(total=run_count, unit="run", desc="sweep", disable=None) as progress_bar:
            for scenario in scenarios:
                active_arms = list(arms)
                for round_index in range(plan.count_rounds(scenario)):
                    # Reversing the order in odd rounds cancels a linear drift of the host's speed.
                    for arm in active_arms[:: -1 if round_index % 2 else 1]:
                        self._set_policy(arm)
                        if plan.warmup:
                            self._warm_up(arm, scenario[0], factory)
                        for spec in scenario:
                            self._run_cell(arm, spec, factory, group_id)
                            self._recorder.save_checkpoint()
                    progress_bar.update(len(arms))
                    active_arms = [
                        arm for arm in active_arms if not self._should_drop(arm, scenario, factory)
                    ]

    def _set_policy(self, arm: Arm) -> None:
        """Switch the engine to the policy of `arm`, which is created on first use."""
        if self._spec_config is None or not self.llm.capabilities.can_switch_policy:
            return
        is_auto = arm.kind == "auto"
        auto_config = arm.get_auto_config(self._spec_config.auto_config) if is_auto else None
        key = repr(auto_config) if is_auto else arm.name
        if key in self._policies:
            self.llm.set_draft_policy(draft_len_schedule=self._policies[key])
            return
        schedule = "auto" if is_auto else arm.schedule or arm.draft_len
        with StartupCost.measure() as self.results.startups[f"arm {arm.name}"]:
            self.llm.set_draft_policy(draft_len_schedule=schedule, auto_config=auto_config)
        self._policies[key] = self.llm.policy

    def _warm_up(self, arm: Arm, spec: LoadSpec, factory: RequestFactory) -> None:
        """Prefill the largest batch once, and decode a small batch once per arm and workload."""
        peak_load = factory.plan.peak_load
        small = spec._replace(concurrency=min(spec.concurrency or 1, WARMUP_CONCURRENCY))
        for key, warmup_spec, max_tokens in (
            ((peak_load.concurrency, factory.name), peak_load, 2),
            ((arm.name, factory.get_load(small).workload), small, WARMUP_TOKENS),
        ):
            if key not in self._completed_warmups:
                self._completed_warmups.add(key)
                batch_spec = warmup_spec._replace(num_requests=warmup_spec.concurrency or 1)
                batch = factory.build_requests(batch_spec, round_index=-1)
                for _, params, _ in batch:
                    params.max_tokens = min(params.max_tokens or max_tokens, max_tokens)
                run_requests(self.llm, batch).raise_for_errors()

    def _run_cell(self, arm: Arm, spec: LoadSpec, factory: RequestFactory, group_id: str) -> None:
        """Add one run to the cell of `arm` and `spec`."""
        load = factory.get_load(spec)
        cell = self.results.find_cell(arm.name, load) or Cell(
            arm=arm.name, load=load, fixed_len=arm.draft_len if arm.kind == "fixed" else None
        )
        round_index = len(cell.runs)
        requests = factory.build_requests(spec, round_index)
        arrivals = factory.generate_arrivals(spec, round_index)
        run = run_requests(self.llm, requests, spec.concurrency, arrivals).raise_for_errors()
        if group_id not in cell.group_id:
            cell.group_id += group_id
        cell.runs.append(run.metrics)
        if round_index == 0:
            self.results.cells.append(cell)
        if spec.phase is not None:
            start_time = min(result.start_time for result in run.results)
            cell.timeline = Timeline.from_steps(run.steps, start_time)
            if arm.kind == "auto":
                cell.settle_steps.append(count_settle_steps(run.steps, spec.concurrency or 1))

    def _should_drop(self, arm: Arm, scenario: Scenario, factory: RequestFactory) -> bool:
        """Return whether a fixed length is `drop_behind` slower than the best in every phase."""
        margin = factory.plan.drop_behind
        if margin is None or arm.kind != "fixed":
            return False
        for load in map(factory.get_load, scenario):
            cell = self.results.find_cell(arm.name, load)
            best = find_best_fixed_cell(self.results.group_by_load()[load], load.metric)
            if not cell or not best or (cell.get_speedup(best, load.metric) or 1) > 1 - margin:
                return False
        return True
