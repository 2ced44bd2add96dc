"""The extension's state for one `PyExecutor`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from trtllm_dyndraft.config.schedule import Schedule, get_reachable_draft_lens
from trtllm_dyndraft.config.speculative import AutoDraftConfig
from trtllm_dyndraft.core.auto.staleness import StaleAwareAutoPolicy
from trtllm_dyndraft.core.broadcast import BroadcastPolicy
from trtllm_dyndraft.core.fallback import FallbackPolicy
from trtllm_dyndraft.core.policy import (
    Choice,
    DraftPolicy,
    EngineCapabilities,
    Load,
    ScheduledPolicy,
)
from trtllm_dyndraft.trtllm.communicator import TrtllmCommunicator
from trtllm_dyndraft.trtllm.drafts import DraftResizer
from trtllm_dyndraft.trtllm.graphs import GraphShapes, list_doubling_shapes
from trtllm_dyndraft.trtllm.modes import BLOCK_MODES, MAX_DRAFT_STEPS, count_target_tokens
from trtllm_dyndraft.trtllm.profiles import load_profile, save_profile
from trtllm_dyndraft.trtllm.reporting import StatsWriter
from trtllm_dyndraft.trtllm.settings import ExtensionSettings
from trtllm_dyndraft.trtllm.steps import StepTracker, build_load


class Controller:
    """Chooses draft lengths if the settings have a schedule, and reports every step.

    It holds no reference to its executor: the first one only measures memory, and must be freed.
    """

    def __init__(
        self, settings: ExtensionSettings, model_engine: Any, dist: Any, log: Callable[[str], None]
    ) -> None:
        spec_config = model_engine.spec_config
        self.steps = StepTracker(
            is_pipelined=dist.pp_size > 1,
            drafts_in_prefill=not (spec_config and spec_config.spec_dec_mode.name in BLOCK_MODES),
        )
        self.graphs: GraphShapes | None = None
        self.drafts: DraftResizer | None = None
        self._settings, self._load, self._has_outcomes = settings, Load(0, 0), False
        self._policy: DraftPolicy | None = None
        self._auto: StaleAwareAutoPolicy | None = None
        self._fallback: FallbackPolicy | None = None
        if settings.schedule:
            self.drafts = DraftResizer(model_engine, is_last_stage=dist.pp_rank == dist.pp_size - 1)
            self._build_policy(settings.schedule, model_engine, dist)
        is_data_parallel = model_engine.llm_args.enable_attention_dp and dist.pp_rank == 0
        has_own_requests = dist.rank == 0 or is_data_parallel
        self._writer = (
            StatsWriter(settings.stats_files, dist.rank, log) if has_own_requests else None
        )

    def choose_draft_len(self, batch: Any, *, is_warmup: bool) -> Choice | None:
        """Return None to leave the length to TensorRT-LLM. Memory is measured at the maximum."""
        self._load = build_load(batch)
        if self.graphs and is_warmup:
            return Choice(self.graphs.max_draft_len)
        return self._policy.choose(self._load) if self._policy else None

    def start_step(self, executor: Any, batch: Any, choice: Choice | None, draft_len: int) -> None:
        choice = replace(choice or Choice(0), draft_len=draft_len)
        step = self.steps.start_step(batch, self._load, choice)
        if self.drafts:
            requests = batch.generation_requests
            self.drafts.fit_kv_cache(executor.kv_cache_manager, requests, step.num_drafts)
            self.drafts.find_padding(requests, step.num_drafts, draft_len)

    def finish_step(
        self, executor: Any, requests: Sequence[Any], previous_lens: Mapping[int, int]
    ) -> None:
        outcome = self.steps.finish_step(requests, previous_lens)
        if outcome and self._writer and outcome.load.batch_size:
            num_active = sum(not request.is_dummy for request in executor.active_requests)
            self._writer.write_step(
                outcome, num_active, len(getattr(executor, "waiting_queue", ()))
            )
        if outcome and self._policy:
            self._has_outcomes = True
            self._policy.observe(outcome.drop_stale_requests())

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        # The executor that only measures memory has no outcomes, and must overwrite no profile.
        path = self._settings.auto and self._settings.auto.save_profile
        if (
            path
            and self._auto
            and self._fallback
            and self._has_outcomes
            and not self._fallback.has_failed
        ):
            save_profile(self._auto.build_profile(), path, self._settings.identity)

    def _build_policy(self, schedule: Schedule, model_engine: Any, dist: Any) -> None:
        llm_args, spec_config = model_engine.llm_args, model_engine.spec_config
        runner, auto = model_engine.cuda_graph_runner, self._settings.auto
        batch_sizes = list(runner.supported_batch_sizes) if runner.enabled else []
        # A checkpoint with several MTP heads lowers `max_draft_len` to their number.
        max_draft_len = spec_config.max_draft_len
        schedule = {bound: min(draft_len, max_draft_len) for bound, draft_len in schedule.items()}
        self._policy = ScheduledPolicy(schedule)
        shapes = [(size, self._policy.choose(Load(size, size)).draft_len) for size in batch_sizes]
        draft_lens = get_reachable_draft_lens(schedule, llm_args.max_batch_size)
        if auto and dist.rank == 0:
            capabilities = _build_capabilities(auto, model_engine, batch_sizes)
            auto_draft_lens = range(capabilities.min_draft_len, max_draft_len + 1)
            self._auto = StaleAwareAutoPolicy(capabilities, load_profile(auto.load_profile))
            self._policy = self._fallback = FallbackPolicy(self._auto, schedule, auto_draft_lens)
            shapes += [(shape.batch_size, shape.draft_len) for shape in self._auto.shapes]
            draft_lens.update(auto_draft_lens)
        # Without attention data parallelism all ranks see one batch, and so agree on a schedule.
        if dist.tp_size * dist.pp_size > 1 and (auto or llm_args.enable_attention_dp):
            communicator = TrtllmCommunicator(dist, attention_dp=llm_args.enable_attention_dp)
            self._policy = BroadcastPolicy(self._policy, communicator)
            # A batch may grow between two broadcasts.
            shapes = communicator.broadcast(shapes + list_doubling_shapes(batch_sizes, draft_lens))
        self.graphs = GraphShapes(
            max_draft_len, llm_args.max_num_tokens, partial(count_target_tokens, spec_config)
        )
        self.graphs.add_shapes(shapes)


def _build_capabilities(
    auto: AutoDraftConfig, model_engine: Any, batch_sizes: list[int]
) -> EngineCapabilities:
    spec_config = model_engine.spec_config
    max_draft_len, mode = spec_config.max_draft_len, spec_config.spec_dec_mode.name
    return EngineCapabilities(
        min_draft_len=min(auto.min_draft_len, max_draft_len),
        max_draft_len=max_draft_len,
        max_batch_size=model_engine.llm_args.max_batch_size,
        max_num_tokens=model_engine.llm_args.max_num_tokens,
        max_context_len=model_engine.max_seq_len,
        graph_batch_sizes=batch_sizes or None,
        max_graphs=auto.max_graphs,
        max_draft_steps=MAX_DRAFT_STEPS[mode],
        drafts_one_step_ahead=True,
        has_mask_tokens=mode == "PARD",
        supports_experts=True,
    )
