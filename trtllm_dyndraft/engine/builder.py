"""Starts an engine: loads the models, warms up, sizes the KV cache and captures the graphs."""

from __future__ import annotations

import logging
import time

from trtllm_dyndraft.config.engine import EngineConfig
from trtllm_dyndraft.engine import kv_memory
from trtllm_dyndraft.engine.capabilities import build_budget_options
from trtllm_dyndraft.engine.device import init_device
from trtllm_dyndraft.engine.engine import Engine
from trtllm_dyndraft.engine.kv_cache_manager import KVCacheManager
from trtllm_dyndraft.engine.model_runner import ModelRunner
from trtllm_dyndraft.engine.policy_setup import install_policy
from trtllm_dyndraft.engine.scheduler import Scheduler
from trtllm_dyndraft.models.loader import load_decoder
from trtllm_dyndraft.spec.drafters.base import create_drafter

logger = logging.getLogger(__name__)


def build_engine(config: EngineConfig) -> Engine:
    """Return an engine that is ready to serve. Only the calling thread may use it."""
    start_time, spec = time.perf_counter(), config.speculative_config
    device = init_device(config.device)
    if spec and spec.synthetic_acceptance_rates:
        logger.warning("Acceptance is synthetic: the output is meaningless, and only for timing")

    target = load_decoder(
        config.model,
        dtype=config.dtype,
        device=device,
        dummy=config.load_format == "dummy",
        max_seq_len=config.max_seq_len,
        revision=config.revision,
        quantization=config.quantization,
    )
    runner = ModelRunner(config, target, create_drafter(config, target))
    limits, is_cuda = runner.limits, device.type == "cuda"
    if is_cuda:
        budget = (
            build_budget_options(spec, spec.auto_config, runner) if spec and spec.is_auto else None
        )
        workspace_bytes = kv_memory.measure_cuda_workspace_bytes(runner, budget)
    else:
        workspace_bytes = kv_memory.estimate_host_workspace_bytes(runner)
    num_pages = kv_memory.compute_num_pages(config.kv_cache_config, runner, workspace_bytes)
    runner.allocate_kv_caches(num_pages)
    if config.cuda_graph_config and runner.supports_cuda_graphs:
        runner.prefill_graphs.capture_graphs(runner.forward_target)

    enable_block_reuse = config.kv_cache_config.enable_block_reuse
    manager = KVCacheManager(num_pages, runner.page_size, limits, enable_block_reuse)
    scheduler = Scheduler(limits, manager, config.enable_chunked_prefill)
    disable_overlap = config.disable_overlap_scheduler
    engine = Engine(runner, scheduler, is_cuda if disable_overlap is None else not disable_overlap)
    schedule = spec and spec.draft_len_schedule
    if spec and spec.max_concurrency:  # The drafter's checkpoint can determine max_draft_len.
        schedule = {spec.max_concurrency: limits.max_draft_len}
    policy_start_time = time.perf_counter()
    install_policy(engine, config, schedule or limits.max_draft_len)
    logger.info(
        "Ready in %.1f s (%.1f s for the policy) on %s, with KV for %d tokens and %d graphs",
        time.perf_counter() - start_time,
        time.perf_counter() - policy_start_time,
        device,
        num_pages * runner.page_size,
        len(runner.decode_graphs.graphs) + len(runner.prefill_graphs.graphs),
    )
    return engine
