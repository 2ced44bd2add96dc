"""Switches an idle engine to a draft policy, and captures the graphs that the policy needs."""

from __future__ import annotations

import logging
from collections.abc import Mapping

from trtllm_dyndraft.config.engine import EngineConfig
from trtllm_dyndraft.config.schedule import parse_schedule, validate_schedule
from trtllm_dyndraft.config.speculative import AutoDraftConfig
from trtllm_dyndraft.core.auto.policy import AutoPolicy
from trtllm_dyndraft.core.auto.profile import Profile, measure_profile
from trtllm_dyndraft.core.policy import DraftPolicy, FixedPolicy, Load, ScheduledPolicy
from trtllm_dyndraft.core.shapes import BatchDescriptor, BudgetOptions, ShapeIndex
from trtllm_dyndraft.engine.capabilities import (
    build_budget_options,
    build_capabilities,
    build_identity,
    get_capture_sizes,
)
from trtllm_dyndraft.engine.engine import Engine
from trtllm_dyndraft.engine.limits import EngineLimits
from trtllm_dyndraft.engine.model_runner import ModelRunner
from trtllm_dyndraft.engine.profiler import StepProfiler
from trtllm_dyndraft.engine.warmup import run_warmup
from trtllm_dyndraft.paths import validate_output_path
from trtllm_dyndraft.spec.step_descriptor import StepDescriptor

logger = logging.getLogger(__name__)

type DraftLenSchedule = int | Mapping[int, int] | str | DraftPolicy


def install_policy(
    engine: Engine,
    config: EngineConfig,
    draft_len_schedule: DraftLenSchedule,
    auto_config: AutoDraftConfig | None = None,
) -> None:
    """Replace `engine.policy`. After an error, the previous policy stays in effect."""
    engine.drain_steps()
    engine.reset_prefix_cache()  # Dummy requests write to arbitrary pages.
    try:
        save_profile(engine)  # The previous policy's state is discarded below.
    except OSError as error:
        logger.error("The profile was not saved to %s: %s", engine.profile_path, error)
    runner, spec = engine.runner, config.speculative_config
    graphs, calibrator = runner.decode_graphs.graphs, runner.calibrator
    settings = auto_config or (spec.auto_config if spec else AutoDraftConfig())
    profile_path = settings.save_profile and validate_output_path(settings.save_profile)
    is_auto = draft_len_schedule == "auto"
    # A custom policy can also return token budgets.
    budget = build_budget_options(spec, auto_config or AutoDraftConfig(), runner) if spec else None
    retained_steps = set(graphs)
    try:
        policy = _create_policy(engine, config, draft_len_schedule, settings)
        if isinstance(policy, AutoPolicy):
            budget = policy.capabilities.budget
        is_static = isinstance(policy, FixedPolicy | ScheduledPolicy)
        if runner.device.type == "cuda" and not (is_static or budget in runner.warmed_up_budgets):
            run_warmup(runner, budget)
        retained_steps |= _capture_policy_graphs(policy, budget, config, runner)
    finally:
        for step in set(graphs) - retained_steps:  # captured only for profiling
            del graphs[step]
        if is_auto:  # Profiling has trained the calibrator on dummy requests.
            calibrator.reset_weights()
    if budget and budget.per_request != calibrator.per_request:  # It determines the prior.
        calibrator.per_request = budget.per_request
        calibrator.reset_weights()

    padded_shapes, graph_config = ShapeIndex(), config.cuda_graph_config
    if not isinstance(policy, FixedPolicy) or (graph_config and graph_config.enable_padding):
        padded_shapes.update(step.shape for step in graphs if step.budget in (None, budget))
    engine.set_policy(policy, budget, padded_shapes)
    engine.profile_path = profile_path or engine.profile_path


def save_profile(engine: Engine) -> None:
    """Write the auto policy's profile, if `auto_config.save_profile` is set."""
    if engine.profile_path and isinstance(engine.policy, AutoPolicy):
        engine.policy.build_profile().update_file(engine.profile_path)


def _create_policy(
    engine: Engine, config: EngineConfig, schedule: DraftLenSchedule, auto_config: AutoDraftConfig
) -> DraftPolicy:
    match schedule:
        case "auto":
            return _create_auto_policy(engine, config, auto_config)
        case int():
            return FixedPolicy(engine.runner.limits.validate_draft_len(schedule))
        case Mapping():
            return _create_scheduled_policy(schedule, config, engine.runner.limits)
        case DraftPolicy():
            return schedule
    raise ValueError(
        f'draft_len_schedule={schedule!r}: expected a length, a table, "auto" or a DraftPolicy'
    )


def _create_scheduled_policy(
    table: Mapping[int, int], config: EngineConfig, limits: EngineLimits
) -> ScheduledPolicy:
    schedule = validate_schedule(parse_schedule(table), None)
    for bound in schedule:
        if bound > limits.max_batch_size:
            logger.warning(
                "draft_len_schedule has the key %d, but a batch holds at most %d requests: "
                "lower the key, or raise max_batch_size and max_num_tokens",
                bound,
                limits.max_batch_size,
            )
    if config.speculative_config and table == config.speculative_config.schedule:
        # The drafter's checkpoint may have lowered max_draft_len, with a warning.
        schedule = {bound: min(length, limits.max_draft_len) for bound, length in schedule.items()}
    limits.validate_draft_len(max(schedule.values()))
    return ScheduledPolicy(schedule)


def _create_auto_policy(
    engine: Engine, config: EngineConfig, auto_config: AutoDraftConfig
) -> AutoPolicy:
    if config.speculative_config is None:
        raise ValueError('draft_len_schedule="auto" needs a speculative_config')
    capabilities = build_capabilities(config, auto_config, engine.runner)
    identity = build_identity(config, engine)
    use_graphs = bool(capabilities.graph_batch_sizes)
    profiler = StepProfiler(engine.runner, capabilities.budget, use_graphs)
    if auto_config.load_profile:
        # A stored identity can lack optional keys, or have another name for the same model.
        profile = Profile.load(auto_config.load_profile, identity)
        profile = profile.model_copy(update={"identity": identity})
    else:
        profile = measure_profile(profiler, capabilities, identity)
    return AutoPolicy(capabilities, profile, profiler)


def _capture_policy_graphs(
    policy: DraftPolicy, budget: BudgetOptions | None, config: EngineConfig, runner: ModelRunner
) -> set[StepDescriptor]:
    shapes = _get_policy_shapes(policy, config, runner)
    steps = [StepDescriptor.from_shape(shape, budget) for shape in shapes]
    # Largest first, so that the others fit in the memory that it leaves in the pool.
    for step in sorted(steps, key=lambda step: -step.shape.num_target_tokens):
        runner.capture_decode_graph(step)
    return set(steps)


def _get_policy_shapes(
    policy: DraftPolicy, config: EngineConfig, runner: ModelRunner
) -> list[BatchDescriptor]:
    """Return the shapes to capture. A custom policy can choose any length at any batch size."""
    if isinstance(policy, AutoPolicy):
        return list(policy.shapes)
    if isinstance(policy, FixedPolicy | ScheduledPolicy):
        keys = tuple(policy.schedule) if isinstance(policy, ScheduledPolicy) else None
        sizes = get_capture_sizes(config, runner, keys)
        return [BatchDescriptor(size, policy.choose(Load(size, size)).draft_len) for size in sizes]
    return [
        BatchDescriptor(size, draft_len)
        for size in get_capture_sizes(config, runner)
        for draft_len in range(runner.limits.max_draft_len + 1)
    ]
