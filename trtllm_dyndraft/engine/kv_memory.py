"""Sizes the KV cache: the free memory, minus the workspace for activations."""

from __future__ import annotations

from pathlib import Path

import psutil
import torch

from trtllm_dyndraft.config.engine import KvCacheConfig
from trtllm_dyndraft.core.shapes import BudgetOptions
from trtllm_dyndraft.engine.model_runner import ModelRunner
from trtllm_dyndraft.engine.warmup import compile_kernels, run_warmup
from trtllm_dyndraft.ops.cpu import attention

_MAX_HOST_FRACTION = 0.5
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def compute_num_pages(config: KvCacheConfig, runner: ModelRunner, workspace_bytes: int) -> int:
    """Return the number of KV pages that fit beside `workspace_bytes` of activations.

    On a CPU this is only an upper bound on memory use: a page takes memory when it is first used.
    """
    fraction = config.free_gpu_memory_fraction
    if runner.device.type == "cuda":
        free_bytes = torch.cuda.mem_get_info(runner.device)[0]
    else:
        free_bytes, fraction = get_free_host_bytes(), min(fraction, _MAX_HOST_FRACTION)
    kv_bytes = int((free_bytes - workspace_bytes) * fraction)
    kv_bytes = min(kv_bytes, config.max_gpu_total_bytes or kv_bytes)

    page_size, num_lookahead_tokens = runner.page_size, runner.limits.max_lookahead_tokens
    # Exclude the null page, and pages that the page table has no entry for.
    num_pages = min(kv_bytes // runner.bytes_per_page - 1, runner.table.page_table[1:].numel())
    if config.max_tokens:  # A request of exactly this length must still fit.
        num_pages = min(num_pages, -(-(config.max_tokens + num_lookahead_tokens) // page_size))
    if num_pages * page_size < num_lookahead_tokens + 2:
        raise ValueError(
            f"{max(kv_bytes, 0) / 2**20:.0f} MiB is too little for a KV cache, after reserving "
            f"{workspace_bytes / 2**20:.0f} MiB for activations: free some memory, lower "
            "max_num_tokens, max_batch_size or max_seq_len, or raise the limits in kv_cache_config"
        )
    return num_pages


def measure_cuda_workspace_bytes(runner: ModelRunner, budget: BudgetOptions | None) -> int:
    """Warm up, and return twice the peak activation memory: for eager steps, and for graphs."""
    runner.allocate_kv_caches(num_pages=1)  # All dummy requests share this placeholder page.
    compile_kernels(runner, budget)
    initial_bytes = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run_warmup(runner, budget)
    torch.cuda.empty_cache()
    return 2 * (torch.cuda.max_memory_allocated() - initial_bytes)


def estimate_host_workspace_bytes(runner: ModelRunner) -> int:
    """Estimate the activations and attention temporaries of the largest prefill step on a CPU.

    Measuring them, as on a GPU, would take minutes.
    """
    target, limits = runner.target, runner.limits
    config, itemsize = target.config, target.dtype.itemsize
    num_tokens = min(limits.max_num_tokens, limits.max_batch_size * target.max_seq_len)
    kv_width = config.num_kv_heads * config.head_dim
    qkv_width = config.num_heads * config.head_dim + 2 * kv_width
    aux_width = runner.drafter.aux_hidden_size
    # Norms and RoPE compute in float32. Aux hidden states exist as output, pending and gathered.
    float32_width = 6 * config.hidden_size + 4 * qkv_width
    bytes_per_token = 4 * float32_width + 3 * itemsize * (config.intermediate_size + aux_width)
    return num_tokens * bytes_per_token + attention.estimate_workspace_bytes(
        num_tokens,
        target.max_seq_len,
        limits.max_draft_len,
        config.num_heads // config.num_kv_heads,
        kv_width,
        itemsize,
    )


def get_free_host_bytes(limit_files: tuple[str, ...] = _CGROUP_LIMITS) -> int:
    """Return the host's available memory, or the unused part of the cgroup limit if smaller."""
    texts = [path.read_text().strip() for path in map(Path, limit_files) if path.is_file()]
    used = psutil.Process().memory_info().rss
    limits = [int(text) - used for text in texts if text.isdigit()]
    return min([psutil.virtual_memory().available, *limits])
