"""2,000 requests, valid, invalid and disconnected, under a load that crosses every tier."""

import asyncio
import collections
import json
import random

import aiohttp
import psutil
import yaml

from tests.byte_model import generate_reference_greedy, write_byte_model
from tests.tiny_models import load_reference, write_eagle3_head
from tests.unittest.serve.server_process import start_model_server, wait_until

SCHEDULE = {2: 3, 4: 2, 8: 1}
LOAD_LEVELS = [(1, 4), (3, 12), (7, 28), (48, 156)]
"""Concurrency and number of requests. A round ramps up and down: 400 requests."""
NUM_ROUNDS, MAX_TOKENS = 5, 8
INVALID_FIELDS = [{"prompt": [999]}, {"prompt": [[1], []]}, {"max_tokens": 0}, {"tools": [{}]}]
MAX_GROWTH_MIB = (3, 16)
"""Of the front end, and of the engine, whose allocator alone varies by several MiB."""


class LoadGenerator:
    def __init__(self, server, cases):
        self.url, self.cases = f"{server.url}/v1/completions", cases
        self.random, self.counts = random.Random(0), collections.Counter()

    async def run_round(self):
        async with aiohttp.ClientSession() as self.session:
            for concurrency, count in LOAD_LEVELS + LOAD_LEVELS[::-1]:
                jobs = iter([self.create_job() for _ in range(count)])
                await asyncio.gather(*(self.run_jobs(jobs) for _ in range(concurrency)))

    def create_job(self):
        senders = [
            self.send_non_streamed,
            self.send_streamed,
            self.send_invalid,
            self.disconnect_midway,
            self.disconnect_immediately,
        ]
        (send,) = self.random.choices(senders, [30, 40, 10, 12, 8])
        prompt, expected = self.random.choice(self.cases)
        length = self.random.randint(1, MAX_TOKENS)
        body = {"prompt": prompt, "max_tokens": length, "temperature": 0, "ignore_eos": True}
        return send, body | {"return_token_ids": True}, expected[:length]

    async def run_jobs(self, jobs):
        for send, body, expected in jobs:
            await send(body, expected)
            self.counts[send.__name__] += 1

    async def send_non_streamed(self, body, expected):
        async with self.session.post(self.url, json=body) as response:
            assert (await response.json())["choices"][0]["token_ids"] == expected

    async def send_streamed(self, body, expected):
        async with self.session.post(self.url, json=body | {"stream": True}) as response:
            *events, done, _ = (await response.text()).split("\n\n")
        choices = [json.loads(event[6:])["choices"][0] for event in events]
        assert [token for choice in choices for token in choice["token_ids"]] == expected
        assert (choices[-1]["finish_reason"], done) == ("length", "data: [DONE]")

    async def send_invalid(self, body, expected):
        async with self.session.post(
            self.url, json=body | self.random.choice(INVALID_FIELDS)
        ) as response:
            assert (response.status, (await response.json())["error"]["code"]) == (400, 400)

    async def disconnect_midway(self, body, expected):
        body |= {"stream": True, "max_tokens": None, "n": 2}
        async with self.session.post(self.url, json=body) as response:
            assert (await response.content.readline()).startswith(b"data: {")
            response.close()

    async def disconnect_immediately(self, body, expected):
        post_task = asyncio.ensure_future(
            self.session.post(self.url, json=body | {"max_tokens": None})
        )
        await asyncio.wait([post_task], timeout=self.random.uniform(0, 0.01))
        post_task.cancel()


def test_a_soak_loses_no_response_and_no_page_and_memory_stays_flat(tmp_path):
    model, rng = write_byte_model(tmp_path / "model"), random.Random(1)
    reference = load_reference(model)
    prompts = [rng.choices(range(256), k=rng.randint(1, 24)) for _ in range(12)]
    cases = [
        (prompt, generate_reference_greedy(reference, prompt, MAX_TOKENS)[0]) for prompt in prompts
    ]
    config = {
        "max_batch_size": 32,
        "iter_stats_max_iterations": 100,
        "kv_cache_config": {"max_tokens": 256, "tokens_per_block": 4},
        "speculative_config": {
            "decoding_type": "Eagle3",
            "speculative_model": str(write_eagle3_head(tmp_path / "head", model)),
            "max_draft_len": 3,
            "draft_len_schedule": SCHEDULE,
        },
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))

    with start_model_server(
        model, "--engine", "embedded", "--config", tmp_path / "config.yaml"
    ) as server:
        generator, memory = LoadGenerator(server, cases), []
        processes = [psutil.Process(server.process.pid), server.engine_process]
        for _ in range(NUM_ROUNDS):
            asyncio.run(generator.run_round())
            memory.append([process.memory_info().rss for process in processes])

        wait_until(lambda: not server.get_iteration_stats())
        server.get_text("/health_generate")
        last = server.get_iteration_stats()[-1]
        steps = [server.get_metric("trtllm_dyndraft_steps_total", draft_len=k) for k in "0123"]
        num_finished = server.get_metric("trtllm_request_success_total")
        log = server.log

    print(generator.counts, f"{steps=}", f"{memory=}")
    assert generator.counts.total() == 2000
    assert all(steps)
    assert last["numActiveRequests"] == last["numQueuedRequests"] == 0
    assert last["kvCacheStats"]["usedNumBlocks"] == 0
    num_abandoned_but_finished = (
        num_finished - generator.counts["send_non_streamed"] - generator.counts["send_streamed"] - 1
    )
    assert 0 <= num_abandoned_but_finished < 40
    assert "Traceback" not in log
    for warm, final, limit in zip(memory[1], memory[-1], MAX_GROWTH_MIB, strict=True):
        assert final - warm < limit * 2**20
