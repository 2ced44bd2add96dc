"""Auto against the best fixed length, found by exhaustive search on simulated devices."""

import copy
import logging
import tracemalloc
from dataclasses import replace
from functools import cache
from itertools import groupby, pairwise

import numpy as np
import pytest

from tests.unittest.core.auto.simulator import (
    ALL_SOURCES,
    CHAT,
    EASY,
    HARD,
    RAGGED,
    SMALL_HEAD,
    TREES,
    SimulatedEngine,
    compute_goodput,
    create_cpu,
    create_h100,
    find_best_fixed_goodput,
    get_draft_lens,
    get_geometric_rates,
)
from trtllm_dyndraft.core.auto.policy import AutoPolicy
from trtllm_dyndraft.core.policy import Load, Outcome, ScheduledPolicy

WORKLOADS = {"chat": CHAT, "easy": EASY, "hard": HARD}
BATCH_SIZES = (1, 4, 16, 64, 128, 256)


@cache
def _plan_h100_policy(budget):
    return create_h100(budget=budget).create_auto_policy()


def create_h100_engine(budget=None):
    return SimulatedEngine(create_h100(budget=budget), copy.deepcopy(_plan_h100_policy(budget)))


def create_engine(device, seed=0, **limits):
    return SimulatedEngine(device, device.create_auto_policy(**limits), seed)


@pytest.mark.parametrize("batch_size", BATCH_SIZES)
@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize(("budget", "min_ratio"), [(None, 0.98), (ALL_SOURCES, 0.975)])
def test_a_short_run_is_close_to_the_best_fixed_length(budget, min_ratio, workload, batch_size):
    steps = create_h100_engine(budget).run(80, batch_size, WORKLOADS[workload], context_growth=2)
    assert compute_goodput(steps) > min_ratio * find_best_fixed_goodput(
        create_h100(), batch_size, WORKLOADS[workload], context_len=335
    )


@pytest.mark.parametrize("batch_size", [1, 8, 48])
@pytest.mark.parametrize("budget", [None, TREES])
def test_goodput_is_robust_to_noise_and_stalls(budget, batch_size):
    runs = [create_engine(create_cpu(budget=budget, seed=seed), seed) for seed in range(4)]
    for engine in runs:
        engine.confidence_spread = 0.5 if budget else 0.0
    steps = [step for engine in runs for step in engine.run(120, batch_size, SMALL_HEAD)]
    assert compute_goodput(steps) > 0.97 * find_best_fixed_goodput(
        create_cpu(), batch_size, SMALL_HEAD
    )


@pytest.mark.parametrize("batch_size", BATCH_SIZES)
@pytest.mark.parametrize("noise", [0.003, 0.05])
def test_latencies_are_learned_from_live_steps_without_a_profile(noise, batch_size):
    device = create_h100(noise=noise, stall_prob=0.02)
    engine = SimulatedEngine(device, AutoPolicy(device.build_capabilities(min_draft_len=1)))
    steps = engine.run(400, batch_size, CHAT)
    assert compute_goodput(steps) > 0.96 * find_best_fixed_goodput(device, batch_size, CHAT)
    assert min(step.choice.draft_len for step in steps) >= 1


@pytest.mark.parametrize("max_draft_steps", [0, 1])
def test_a_drafter_with_a_constant_step_count_drafts_deeper(max_draft_steps):
    engine = create_engine(create_h100(draft_step_ms=1.5, max_draft_steps=max_draft_steps))
    steps = engine.run(200, 4, CHAT)
    autoregressive_steps = create_engine(create_h100(draft_step_ms=1.5)).run(200, 4, CHAT)
    assert get_draft_lens(steps)[-1] > get_draft_lens(autoregressive_steps)[-1]
    assert compute_goodput(steps) > 0.98 * find_best_fixed_goodput(engine.device, 4, CHAT)


@pytest.mark.parametrize(("drafts_one_step_ahead", "expected"), [(False, 1), (True, 2)])
def test_a_probe_from_length_zero_lasts_until_its_drafts_are_verified(
    drafts_one_step_ahead, expected
):
    engine = create_engine(
        create_cpu(noise=0.0, stall_prob=0.0), drafts_one_step_ahead=drafts_one_step_ahead
    )
    steps = engine.run(300, 4, get_geometric_rates(0.0))[50:-10]
    runs = groupby(step.choice.is_probe for step in steps)
    assert max(len(list(run)) for is_probe, run in runs if is_probe) == expected


def test_a_local_goodput_maximum_is_skipped():
    """At 64 requests, length 6 has 448 tokens, which is slower than the 512 of length 7."""
    assert get_draft_lens(create_h100_engine().run(60, 64, get_geometric_rates(0.98)))[-1] == 7


@pytest.mark.parametrize("budget", [None, RAGGED])
@pytest.mark.parametrize(("rate", "best"), [(0.0, 0), (1.0, 8)])
def test_rates_of_zero_and_one_work(budget, rate, best):
    assert (
        get_draft_lens(create_h100_engine(budget).run(300, 16, get_geometric_rates(rate)))[-100:]
        == [best] * 100
    )


@pytest.mark.parametrize("batch_size", [1, 16, 256])
def test_drafts_stay_short_when_only_the_first_position_is_accepted(batch_size):
    rates = (0.85, 0.25, 0.05, 0, 0, 0, 0, 0)
    steps = create_h100_engine().run(250, batch_size, rates)
    assert compute_goodput(steps) > 0.98 * find_best_fixed_goodput(create_h100(), batch_size, rates)


def test_speculation_is_disabled_at_low_acceptance_and_resumes():
    engine, low_rates = create_engine(create_cpu()), get_geometric_rates(0.05)
    steps = engine.run(300, 4, low_rates)
    assert np.mean(np.array(get_draft_lens(steps)) == 0) > 0.85
    assert any(step.choice.is_probe for step in steps[-50:])
    assert compute_goodput(steps[50:]) > 0.98 * find_best_fixed_goodput(create_cpu(), 4, low_rates)
    assert min(get_draft_lens(engine.run(100, 4, get_geometric_rates(0.85))[60:])) >= 3


def test_speculation_resumes_when_every_step_has_a_prefill():
    engine = create_h100_engine()
    assert (
        get_draft_lens(engine.run(100, 256, get_geometric_rates(0.1), num_prefill_tokens=500))[-1]
        == 0
    )
    assert get_draft_lens(engine.run(100, 256, EASY, num_prefill_tokens=500))[-1] >= 2


@pytest.mark.parametrize(("batch_size", "max_switches"), [(1, 50), (64, 20)])
def test_hysteresis_limits_switches_between_tied_lengths(batch_size, max_switches):
    device = create_h100()

    def compute_gain_of_length_3(rate):
        engines = [SimulatedEngine(device, ScheduledPolicy({256: length})) for length in (2, 3)]
        two, three = (
            compute_goodput(engine.run(1, batch_size, get_geometric_rates(rate)))
            for engine in engines
        )
        return three - two

    rates = get_geometric_rates(
        min(np.arange(0.2, 0.9, 0.005), key=lambda rate: abs(compute_gain_of_length_3(rate)))
    )
    steps = create_h100_engine().run(2000, batch_size, rates)
    assert sum(a != b for a, b in pairwise(get_draft_lens(steps))) <= max_switches
    assert compute_goodput(steps) > 0.98 * find_best_fixed_goodput(device, batch_size, rates)


def test_context_length_changes_the_choice_at_one_batch_size():
    engine, rates, lengths = create_h100_engine(), get_geometric_rates(0.4), []
    for context_len, draft_attention_ms in ((100, 0.0), (4000, 0.0), (4000, 45e-6)):
        engine.device.draft_attention_ms = draft_attention_ms
        steps = engine.run(400, 256, rates, context_len=context_len)
        assert compute_goodput(steps) > 0.97 * find_best_fixed_goodput(
            engine.device, 256, rates, context_len=context_len
        )
        lengths.append(get_draft_lens(steps)[-1])
    assert [length > 0 for length in lengths] == [False, True, False]


TRACE = [(256, HARD), (256, EASY), (1, HARD), (64, EASY), (64, HARD), (1, EASY)]


@pytest.mark.parametrize("budget", [None, ALL_SOURCES])
def test_the_choice_converges_within_50_steps_of_a_workload_shift(budget):
    engine = create_h100_engine(budget)
    for batch_size, rates in TRACE:
        settled = engine.run(120, batch_size, rates)[50:]
        assert compute_goodput(settled) > 0.97 * find_best_fixed_goodput(
            create_h100(), batch_size, rates
        )


def test_auto_beats_the_best_static_schedule_on_a_shifting_trace():
    def measure_ms_per_token(engine, phases, num_steps):
        return sum(
            size / compute_goodput(engine.run(num_steps, size, rates)) for size, rates in phases
        )

    def find_best_static_ms(size):
        phases = [phase for phase in TRACE if phase[0] == size]
        return min(
            measure_ms_per_token(
                SimulatedEngine(create_h100(), ScheduledPolicy({256: k})), phases, 1
            )
            for k in range(9)
        )

    static = sum(find_best_static_ms(size) for size in {size for size, _ in TRACE})
    assert static > 1.05 * measure_ms_per_token(create_h100_engine(), TRACE, 200)


def test_a_uniform_slowdown_does_not_change_the_choice():
    engine = create_h100_engine()
    engine.run(50, 128, CHAT)
    engine.device.sample_jitter = lambda: 1.5
    steps = engine.run(300, 128, CHAT)
    assert compute_goodput(steps) > 0.98 * find_best_fixed_goodput(create_h100(), 128, CHAT)
    assert steps[-1].choice.goodputs[2] == pytest.approx(compute_goodput(steps) / 1.5, rel=0.03)


def test_prefill_steps_and_a_stall_do_not_change_predictions():
    engine = create_h100_engine()
    engine.run(50, 64, CHAT)
    before = engine.policy.build_profile().step_ms(64, 3, 256)
    engine.run(20, 64, CHAT, num_prefill_tokens=4000)
    jitters = iter([100.0])
    engine.device.sample_jitter = lambda: next(jitters, 1.0)
    engine.run(3, 64, CHAT)
    assert engine.policy.build_profile().step_ms(64, 3, 256) == pytest.approx(before, rel=0.01)


def test_drafts_in_a_mixed_batch_use_the_marginal_latency():
    engine = create_h100_engine()
    alone = get_draft_lens(engine.run(40, 32, CHAT))[-1]
    assert 0 < get_draft_lens(engine.run(4, 32, CHAT, num_prefill_tokens=4000))[-1] < alone


def test_requests_that_cannot_draft_after_prefill_are_not_rejections():
    policy, no_counts = create_h100_engine().policy, np.zeros(0, int)
    first = policy.choose(Load(64, 64, 64 * 256)).draft_len
    for _ in range(10):
        load = Load(64, 64, 64 * 256, num_prefill_tokens=4000)
        policy.observe(Outcome(load, policy.choose(load), no_counts, no_counts))
    assert policy.choose(Load(64, 64, 64 * 256)).draft_len == first > 0


@pytest.mark.parametrize(
    ("batch_size", "mix", "gain"),
    [(1, [CHAT], 1.2), (4, [CHAT], 1.12), (64, [EASY, HARD], 1.12), (128, [EASY, HARD], 1.12)],
)
def test_a_budget_beats_uniform_chains(batch_size, mix, gain):
    steps = create_h100_engine(ALL_SOURCES).run(100, batch_size, *mix)
    assert compute_goodput(steps) > gain * find_best_fixed_goodput(create_h100(), batch_size, *mix)


def test_the_budget_follows_a_burst_of_suffix_matches():
    engine = create_engine(create_cpu(budget=ALL_SOURCES, noise=0.0, stall_prob=0.0))
    before = engine.run(60, 1, SMALL_HEAD)
    burst = engine.run(5, 1, SMALL_HEAD, match_len=32)
    after = engine.run(20, 1, SMALL_HEAD)
    assert before[-1].choice.num_tokens <= 12
    assert min(step.choice.num_tokens for step in burst[2:]) >= 24
    assert after[-1].choice.num_tokens <= 16


def test_budgets_divide_evenly_without_per_request():
    budget = replace(TREES, per_request=False)
    steps = create_engine(create_cpu(budget=budget)).run(100, 6, CHAT)
    budgets = [step.choice.num_tokens for step in steps if step.choice.num_tokens]
    assert budgets
    assert all(num_tokens % 6 == 0 for num_tokens in budgets)
    assert compute_goodput(steps) > 0.95 * find_best_fixed_goodput(create_cpu(), 6, CHAT)


def test_a_choice_reports_and_logs_its_predicted_goodputs(caplog):
    with caplog.at_level(logging.DEBUG, "trtllm_dyndraft.core.auto"):
        choice = create_engine(create_cpu(noise=0.0, stall_prob=0.0)).run(200, 48, CHAT)[-1].choice
    for length in range(4):
        steps = SimulatedEngine(create_cpu(), ScheduledPolicy({48: length})).run(1, 48, CHAT)
        assert choice.goodputs[length] == pytest.approx(compute_goodput(steps), rel=0.05)
    assert list(choice.goodputs) == list(range(9))
    assert str(choice.goodputs) in caplog.text


def test_the_same_outcomes_give_the_same_choices():
    first, second = (create_engine(create_cpu(budget=TREES)).run(60, 3, CHAT) for _ in range(2))
    assert first == second


def test_memory_does_not_grow_with_steps():
    engine = create_h100_engine(ALL_SOURCES)
    engine.run(200, 4, CHAT)
    tracemalloc.start()
    auto_filter, allocated_bytes = tracemalloc.Filter(True, "*/trtllm_dyndraft/core/auto/*"), []
    for _ in range(2):  # The first round also counts allocations that replace older objects.
        engine.run(400, 4, CHAT)
        traces = tracemalloc.take_snapshot().filter_traces([auto_filter]).traces
        allocated_bytes.append(sum(trace.size for trace in traces))
    tracemalloc.stop()
    assert allocated_bytes[0] > 0
    assert (
        allocated_bytes[1] - allocated_bytes[0] < 3_200
    )  # One float kept for each step would be more.
