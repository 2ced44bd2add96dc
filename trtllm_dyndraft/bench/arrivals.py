"""Request arrival times, and the concurrency limit."""

from __future__ import annotations

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate

from trtllm_dyndraft.bench.data.samples import Sample


def generate_arrival_times(
    count: int, rate: float | None, burstiness: float, seed: int
) -> list[float]:
    """Return `count` arrival times at `rate` requests per second, or zeros if `rate` is None.

    Intervals are gamma-distributed with shape `burstiness`: 1 is a Poisson process.
    """
    if rate is None or rate == math.inf:
        return [0.0] * count
    rng = random.Random(seed)
    intervals = (rng.gammavariate(burstiness, 1 / (rate * burstiness)) for _ in range(count - 1))
    return list(accumulate(intervals, initial=0.0))


def scale_recorded_arrivals(samples: Sequence[Sample], rate: float | None) -> list[float]:
    """Return the samples' recorded arrival times, scaled to a mean of `rate` if it is set."""
    times = [sample.arrival_s or 0.0 for sample in samples]
    scale = (len(times) - 1) / rate / times[-1] if rate and times[-1] else 1.0
    return [seconds * scale for seconds in times]


async def send_requests[T](
    send: Callable[[int], Awaitable[T]],
    arrivals: Sequence[float],
    max_concurrency: int | None,
    pause_engine: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> list[T]:
    """Await `send(index)` at each arrival time, with at most `max_concurrency` in flight.

    The requests that can start at time 0 are all submitted inside `pause_engine()`.
    """
    semaphore = asyncio.Semaphore(max_concurrency or len(arrivals))
    start_time = time.perf_counter()

    async def send_at_arrival_time(index: int) -> T:
        if arrivals[index]:
            await asyncio.sleep(start_time + arrivals[index] - time.perf_counter())
        async with semaphore:
            return await send(index)

    with pause_engine():
        tasks = [asyncio.create_task(send_at_arrival_time(index)) for index in range(len(arrivals))]
        await asyncio.sleep(0)
    return await asyncio.gather(*tasks)
