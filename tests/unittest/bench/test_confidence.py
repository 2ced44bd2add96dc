"""Coverage of the confidence intervals, on a simulated shared host."""

import numpy as np
import pytest

from trtllm_dyndraft.bench.confidence import (
    RatioEstimate,
    average_estimates,
    compare_paired,
    compare_prediction,
    compare_unpaired,
    estimate_ratio,
)

TRIAL_COUNT = 400
MIN_COVERAGE = 0.925  # 0.95, less about two standard errors of the simulation


def simulate_runs(rng, speeds, run_count, *, is_interleaved=True, noise=0.05):
    """Return each arm's runs. The host drifts and stalls, and each round has its own workload."""
    arm_indices = range(len(speeds))
    order = [(arm, i) for i in range(run_count) for arm in arm_indices[:: -1 if i % 2 else 1]]
    workloads = rng.lognormal(0, 0.1, run_count)
    runs, drift = [[] for _ in speeds], rng.normal(0, noise / 0.6)
    for arm, run_index in order if is_interleaved else sorted(order):
        drift = 0.8 * drift + rng.normal(0, noise)
        stall = rng.exponential(4 * noise) * (rng.random() < 0.1)
        slowdown = np.exp(drift + stall + rng.normal(0, noise))
        runs[arm].append((100, workloads[run_index] * slowdown / speeds[arm]))
    return runs


def simulate_estimates(speeds, run_count, *, is_interleaved=True, noise=0.05):
    """Divide the first arm by the fastest of the others, in each trial."""
    rng, estimates = np.random.default_rng(0), []
    for _ in range(TRIAL_COUNT):
        runs, *others = simulate_runs(
            rng, speeds, run_count, is_interleaved=is_interleaved, noise=noise
        )
        comparisons = [compare_paired(runs, o, is_interleaved=is_interleaved) for o in others]
        primary, *rest = sorted(comparisons, key=lambda comparison: comparison.ratio)
        estimates.append(estimate_ratio(primary, rest))
    return estimates


def get_coverage(estimates, true_ratio):
    return np.mean([e.interval[0] <= true_ratio <= e.interval[1] for e in estimates])


@pytest.mark.parametrize("is_interleaved", [True, False])
@pytest.mark.parametrize("run_count", [3, 10])
@pytest.mark.parametrize("speeds", [[1, 1], [1] * 7, [1.2, 1, 0.97, 0.6]])
def test_the_interval_covers_the_ratio_to_the_true_best(speeds, run_count, is_interleaved):
    estimates = simulate_estimates(speeds, run_count, is_interleaved=is_interleaved)
    assert get_coverage(estimates, speeds[0] / max(speeds[1:])) >= MIN_COVERAGE


@pytest.mark.parametrize(("run_count", "noise"), [(3, 0.01), (10, 0.05)])
def test_a_real_gain_is_conclusive(run_count, noise):
    estimates = simulate_estimates([1.25, 1, 0.9, 0.6], run_count, noise=noise)
    assert np.mean([estimate.is_conclusive for estimate in estimates]) > 0.85


def test_the_geometric_mean_covers_the_true_ratio_despite_selection_at_each_load():
    estimates = simulate_estimates([1] * 7, 5)
    means = [average_estimates(estimates[i : i + 8]) for i in range(0, TRIAL_COUNT, 8)]
    assert np.mean([mean.value for mean in means]) < 0.97
    assert get_coverage(means, 1) >= MIN_COVERAGE


def test_a_peer_and_a_prediction_are_covered():
    rng = np.random.default_rng(0)
    trials = [[simulate_runs(rng, [1], count)[0] for count in (3, 5)] for _ in range(TRIAL_COUNT)]
    peers = [estimate_ratio(compare_unpaired(*trial)) for trial in trials]
    predictions = [estimate_ratio(compare_prediction(100, trial[1])) for trial in trials]
    assert min(get_coverage(peers, 1), get_coverage(predictions, 1)) >= MIN_COVERAGE


def test_small_errors_give_the_paired_t_interval():
    runs = [(1, np.exp(-log_ratio)) for log_ratio in (0.01, 0.02, 0.03)]
    estimate = estimate_ratio(compare_paired(runs, [(1, 1)] * 3, is_interleaved=True))
    margin = 4.303 * 0.01 / np.sqrt(3)
    assert np.log(estimate.interval) == pytest.approx([0.02 - margin, 0.02 + margin], abs=1e-4)


def test_two_runs_give_no_interval_and_neither_does_a_mean_that_includes_them():
    estimate = estimate_ratio(compare_paired([(2, 1)] * 2, [(1, 1)] * 2, is_interleaved=True))
    assert str(estimate) == "2.000 inconclusive (under 3 runs)"
    assert average_estimates([estimate, RatioEstimate(2, (1.9, 2.1))]).interval is None
