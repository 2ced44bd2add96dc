"""Graph planning, on the simulated H100."""

import pytest

from tests.unittest.core.auto.simulator import (
    ALL_SOURCES,
    CHAT,
    GRAPH_SIZES,
    SimulatedEngine,
    compute_goodput,
    create_cpu,
    create_h100,
    find_best_fixed_goodput,
)
from trtllm_dyndraft.core.auto.policy import AutoPolicy
from trtllm_dyndraft.core.shapes import BatchDescriptor


@pytest.mark.parametrize("budget", [None, ALL_SOURCES])
def test_planning_meets_the_startup_budget_and_skips_the_slow_token_count(budget):
    device = create_h100(budget=budget)
    shapes = device.create_auto_policy().shapes
    assert set(shapes) <= {shape for shape, _ in device.measured}
    # A capture takes about 35 ms and two steps, and each timing two more.
    captures_ms = sum(35 + 2 * step_ms for step_ms in dict(device.measured).values())
    assert captures_ms + sum(2 * step_ms for _, step_ms in device.measured) < 18_000
    assert all(shape.num_target_tokens != 448 for shape in shapes)
    assert all(BatchDescriptor(shape.batch_size, 0) in shapes for shape in shapes)


def test_budgets_use_coarse_batch_sizes():
    shapes = create_h100(budget=ALL_SOURCES).create_auto_policy().shapes
    sizes = {shape.batch_size for shape in shapes if shape.num_tokens}
    assert sizes == {1, 2, 4, 8, 16, 32, 64, 128, 192, 256}


def test_an_engine_for_one_request_still_gets_full_trees():
    assert (
        BatchDescriptor(1, 8, 64)
        in create_h100(budget=ALL_SOURCES).create_auto_policy(max_batch_size=1).shapes
    )


@pytest.mark.parametrize("batch_size", [1, 64, 256])
@pytest.mark.parametrize("budget", [None, ALL_SOURCES])
def test_a_low_graph_limit_keeps_most_of_the_goodput(budget, batch_size):
    device = create_h100(budget=budget)
    policy = device.create_auto_policy(max_graphs=40)
    assert len(policy.shapes) <= 40
    steps = SimulatedEngine(device, policy).run(80, batch_size, CHAT)
    assert compute_goodput(steps) > 0.85 * find_best_fixed_goodput(device, batch_size, CHAT)


def test_without_measurements_every_length_that_fits_is_planned():
    shapes = AutoPolicy(
        create_h100().build_capabilities(min_draft_len=1, max_num_tokens=1024)
    ).shapes
    all_shapes = {BatchDescriptor(size, length) for size in GRAPH_SIZES for length in range(1, 9)}
    assert set(shapes) == {shape for shape in all_shapes if shape.num_target_tokens <= 1024}


def test_an_engine_without_graphs_plans_none():
    assert create_cpu().create_auto_policy().shapes == []


def test_stalled_startup_timings_are_measured_again():
    class StallingTimer:
        """Multiplies the first timing of every fifth shape by 1.5."""

        def __init__(self):
            self.device, self.seen = create_h100(), {}
            self.measure_draft_prefill_ms = self.device.measure_draft_prefill_ms

        def measure_step_ms(self, shape, context_len):
            is_new = shape not in self.seen
            stalls = is_new and self.seen.setdefault(shape, len(self.seen)) % 5 == 0
            return self.device.measure_step_ms(shape, context_len) * (1.5 if stalls else 1)

    timer = StallingTimer()
    profile = AutoPolicy(timer.device.build_capabilities(), None, timer).build_profile()
    for timing in profile.timings:
        true_ms = timer.device.get_true_ms(
            timing.shape, timing.shape.batch_size * timing.context_len
        )
        assert timing.step_ms < 1.15 * true_ms
