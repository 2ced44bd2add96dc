"""Measures the front end's CPU time per stream chunk, with a scripted engine.

python -m benchmarks.front_end [STREAMS] [STEP_MS]
"""

import asyncio
import sys
import time

import aiohttp
import psutil

from tests.unittest.serve.scripted_engine import TOKENS_PER_STEP
from tests.unittest.serve.server_process import start_scripted_server

NUM_STEPS = 600


async def count_chunks(url, num_streams):
    body = {"prompt": [1, 2, 3], "max_tokens": NUM_STEPS * TOKENS_PER_STEP, "stream": True}

    async def read_stream(session):
        async with session.post(f"{url}/v1/completions", json=body) as response:
            return (await response.read()).count(b"data: {")

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return sum(await asyncio.gather(*(read_stream(session) for _ in range(num_streams))))


def main(num_streams=256, step_ms=12.8):
    engine = {"max_batch_size": int(num_streams), "step_s": step_ms / 1000}
    with start_scripted_server(engine=engine) as server:
        front_end = psutil.Process(server.process.pid)
        cpu_s, wall_s = -sum(front_end.cpu_times()[:2]), -time.perf_counter()
        num_chunks = asyncio.run(count_chunks(server.url, int(num_streams)))
        cpu_s, wall_s = cpu_s + sum(front_end.cpu_times()[:2]), wall_s + time.perf_counter()
    print(
        f"{num_chunks} chunks for {num_streams * NUM_STEPS:.0f} updates in {wall_s:.2f} s "
        f"({num_chunks / wall_s:.0f} chunks/s; the engine alone needs "
        f"{NUM_STEPS * step_ms / 1000:.2f} s): {cpu_s / num_chunks * 1e6:.1f} us of CPU per chunk"
    )


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
