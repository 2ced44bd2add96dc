import asyncio
from contextlib import contextmanager

import numpy as np
import pytest
from scipy import stats

from trtllm_dyndraft.bench.arrivals import (
    generate_arrival_times,
    scale_recorded_arrivals,
    send_requests,
)
from trtllm_dyndraft.bench.data.samples import Sample


def test_a_burstiness_of_one_is_a_poisson_process():
    gaps = np.diff(generate_arrival_times(4000, rate=20, burstiness=1, seed=0))
    assert stats.kstest(gaps, stats.expon(scale=1 / 20).cdf).pvalue > 0.01


def test_burstiness_changes_the_variance_and_not_the_rate():
    gaps = np.diff(generate_arrival_times(20_000, rate=20, burstiness=0.25, seed=0))
    assert gaps.mean() == pytest.approx(1 / 20, rel=0.05)
    assert gaps.std() / gaps.mean() == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("rate", [None, float("inf")])
def test_without_a_finite_rate_all_arrive_at_once(rate):
    assert generate_arrival_times(3, rate, burstiness=1, seed=0) == [0, 0, 0]


def test_recorded_arrivals_are_scaled_to_a_rate():
    samples = [Sample([1], 1, arrival_s=seconds) for seconds in (0, 1, 10)]
    assert scale_recorded_arrivals(samples, None) == [0, 1, 10]
    assert scale_recorded_arrivals(samples, 2) == pytest.approx([0, 0.1, 1])


def test_the_first_batch_is_sent_while_the_engine_is_paused_and_concurrency_is_limited():
    events, in_flight = [], set()

    @contextmanager
    def pause_engine():
        yield
        events.append("released")

    async def send(index):
        in_flight.add(index)
        events.append(len(in_flight))
        await asyncio.sleep(0)
        in_flight.remove(index)
        return index

    assert asyncio.run(send_requests(send, [0.0] * 7, 3, pause_engine)) == list(range(7))
    assert events[:4] == [1, 2, 3, "released"]
    assert max(events[4:]) <= 3
