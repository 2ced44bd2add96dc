"""Runs every kernel specialisation at start-up, so that nothing compiles while serving."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from trtllm_dyndraft.config.sampling import SamplingParams
from trtllm_dyndraft.core.shapes import BatchDescriptor, BudgetOptions
from trtllm_dyndraft.engine.dummy_requests import DummyRequests
from trtllm_dyndraft.engine.limits import EngineLimits
from trtllm_dyndraft.engine.model_runner import ModelRunner
from trtllm_dyndraft.engine.request import RequestAllocation
from trtllm_dyndraft.ops.metadata import AttentionMetadata, QueryGroup
from trtllm_dyndraft.spec.step_descriptor import StepDescriptor

_PREFILL_SIZES = (16, 32, 64, 128, 256)  # Above the last, the kernels' tile sizes are constant.


def compile_kernels(runner: ModelRunner, budget: BudgetOptions | None) -> None:
    """Run the warm-up shapes concurrently, on padding inputs, so that they compile in parallel."""
    from trtllm_dyndraft.ops.triton.launch import run_concurrently

    table, stream = runner.table, torch.cuda.current_stream()

    def run_decode(step: StepDescriptor) -> None:
        inputs = table.request_state.new_empty(2, step.shape.batch_size)
        runner.execute_step(step, runner.fill_padding(inputs))

    def run_prefill(num_tokens: int) -> None:
        zeros = table.request_state.new_zeros(num_tokens)
        group = QueryGroup(zeros[:1], zeros[:1], zeros[:1], zeros[:1], num_tokens)
        metadata = AttentionMetadata(table.page_table, zeros, zeros, zeros - 1, (group,))
        runner.forward_target(zeros, metadata)

    @torch.inference_mode()
    def run_on_stream(task: Callable[[], None]) -> None:
        torch.cuda.set_stream(stream)
        task()

    tasks = [partial(run_prefill, size) for size in _PREFILL_SIZES]
    tasks += [partial(run_decode, step) for step in _get_warmup_steps(runner.limits, budget)]
    run_concurrently([partial(run_on_stream, task) for task in tasks])


def run_warmup(runner: ModelRunner, budget: BudgetOptions | None) -> None:
    """Run eager steps at power-of-two batch sizes and at `_PREFILL_SIZES`, with logprobs."""
    dummies, limits = DummyRequests(runner), runner.limits
    cases = [(step, step.shape.batch_size) for step in _get_warmup_steps(limits, budget)]
    plain_step = StepDescriptor(BatchDescriptor(1, 0))
    cases += [(plain_step, size - 1) for size in (*_PREFILL_SIZES, limits.max_num_tokens)]
    for step, num_prefill_tokens in cases:
        with dummies.create_prefill_batch(num_prefill_tokens) as batch:
            chunk = batch.chunks[0]
            chunk.request.params = SamplingParams(logprobs=1)
            batch.decoding.append((chunk.request, RequestAllocation(chunk.slot, 0)))
            runner.launch_step(batch, step).timer.wait_elapsed_ms()
            runner.drafter.flush_pending_states()
    runner.calibrator.reset_weights()
    runner.warmed_up_budgets.add(budget)


def _get_warmup_steps(limits: EngineLimits, budget: BudgetOptions | None) -> list[StepDescriptor]:
    max_size, max_len = limits.max_batch_size, limits.max_draft_len
    sizes = [min(2**power, max_size) for power in range((max_size - 1).bit_length() + 1)]
    shapes = [BatchDescriptor(size, draft_len) for size in sizes for draft_len in {0, max_len}]
    if max_len > 1:  # A block drafter's kernels also depend on the draft length.
        shapes += [BatchDescriptor(1, 1), BatchDescriptor(max_size, 1)]
    if budget:
        # Full trees have the widest beams.
        trees = [(size, max_len, size * budget.max_nodes) for size in sizes if size <= 32]
        shortest = [(1, 1, 2), (max_size, 1, 2 * max_size)]
        shapes += [
            BatchDescriptor(size, draft_len, min(num_tokens, limits.max_verified_tokens))
            for size, draft_len, num_tokens in [
                (1, max_len, max_len + 1),
                (1, max_len, 32),
                *trees,
                *shortest,
            ]
        ]
    return [StepDescriptor.from_shape(shape, budget) for shape in shapes]
