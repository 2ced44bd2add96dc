"""Loads the engines of a sweep: one for all arms if it can switch policy, else one per arm."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trtllm_dyndraft.bench.acceptance import apply_synthetic_acceptance, parse_speculative_config
from trtllm_dyndraft.bench.data.datasets import Dataset
from trtllm_dyndraft.bench.preflight import validate_inputs
from trtllm_dyndraft.bench.recorder import ResultRecorder
from trtllm_dyndraft.bench.report import StartupCost
from trtllm_dyndraft.bench.runner import SamplingOptions, load_llm
from trtllm_dyndraft.bench.sweep.arms import BEST, PLAIN, Arm, build_shared_config, parse_arms
from trtllm_dyndraft.bench.sweep.best_schedule import find_best_schedule
from trtllm_dyndraft.bench.sweep.plan import Plan
from trtllm_dyndraft.bench.sweep.results import SweepResults
from trtllm_dyndraft.bench.sweep.sweep import Sweep
from trtllm_dyndraft.bench.sweep.tables import print_sweep
from trtllm_dyndraft.config.speculative import DecodingBaseConfig
from trtllm_dyndraft.llmapi.llm import choose_engine, get_capabilities

logger = logging.getLogger(__name__)


def sweep_model(
    model: str,
    args: Mapping[str, Any],
    plan: Plan,
    dataset: Dataset,
    sampling: SamplingOptions,
    output_json: Path | None = None,
) -> SweepResults:
    """Measure `plan` on `LLM(model, **args)`, and save the results to `output_json`."""
    acceptances = [spec.acceptance for spec in plan.load_specs]
    default = next(filter(None, acceptances), None)
    if default and None in acceptances:
        logger.warning("Loads without an acceptance are synthetic too, at the rates of %s", default)
    args = apply_synthetic_acceptance(args, default)
    spec_config = parse_speculative_config(args)
    arms = _select_arms(plan, spec_config)
    args["engine"] = choose_engine(args.get("engine", "auto"), args)
    if not plan.request_rate:
        args.setdefault("max_batch_size", plan.peak_load.concurrency)

    can_switch = get_capabilities(args["engine"]).can_switch_policy
    shared_arms = [arm for arm in arms if can_switch and arm != PLAIN]
    separate_arms = sorted((a for a in arms if a not in shared_arms), key=lambda arm: arm == BEST)
    for arm in separate_arms:
        arm.build_config(spec_config)  # Reject an invalid schedule before any engine loads.
    validate_inputs(model, args, dataset, sampling, plan.sample_count)

    results: SweepResults | None = None
    config: DecodingBaseConfig | None
    with ResultRecorder(
        output_json, lambda: results.get_if_measured() if results else None, print_sweep
    ).record() as recorder:
        for group in filter(None, [shared_arms, *([arm] for arm in separate_arms)]):
            if spec_config and group is shared_arms:
                name, config = "engine", build_shared_config(group, spec_config)
            else:
                if results and group == [BEST]:
                    group = [
                        find_best_schedule(results, results.group_by_load(), allow_increase=False)
                    ]
                name, config = f"engine for {group[0].name}", group[0].build_config(spec_config)
            with StartupCost.measure() as startup_cost:
                llm = load_llm(model, _replace_spec_config(args, config))
            with llm:
                sweep = Sweep(llm, recorder, results)
                results = sweep.results
                results.startups[name] = startup_cost
                sweep.run(plan, dataset, sampling, arms=group)
            del llm, sweep  # Free the device memory before the next engine loads.
    return recorder.result


def _select_arms(plan: Plan, spec_config: DecodingBaseConfig | None) -> list[Arm]:
    """Parse `plan.arms`. Omit `best` if no load has a concurrency, which a schedule's keys need."""
    arms = parse_arms(plan.arms, spec_config)
    if BEST in arms and not any(arm.kind == "fixed" for arm in arms):
        raise ValueError(f"the arm 'best' needs fixed lengths, and arms={plan.arms!r} has none")
    return [arm for arm in arms if arm != BEST or plan.peak_load.concurrency]


def _replace_spec_config(
    args: Mapping[str, Any], config: DecodingBaseConfig | None
) -> dict[str, Any]:
    """Return `args` with `config`, and with `max_num_tokens` raised to fit any longer drafts."""
    new_args = {**args, "speculative_config": config}
    original = parse_speculative_config(args)
    if config and original and args.get("max_num_tokens") and args.get("max_batch_size"):
        extra_len = max((config.max_draft_len or 0) - (original.max_draft_len or 1), 0)
        new_args["max_num_tokens"] += extra_len * args["max_batch_size"]
    return new_args
