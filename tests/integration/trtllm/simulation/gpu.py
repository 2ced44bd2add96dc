"""A rank's simulated GPU: its clock, the toy model's KV cache, and a record of every step."""

import json
import random
import time
from collections import defaultdict
from pathlib import Path

from tests.integration.trtllm.simulation import toy_model
from tests.integration.trtllm.simulation.ranks import WORLD

WAVE_SIZE_FILE = "wave_size"
"""Holds the number of requests that an idle executor waits for, so that runs are repeatable."""


class KvAllocation:
    """The KV cache capacity of one request, in tokens."""

    def __init__(self, capacity=0):
        self.capacity, self._num_written, self._written_in = capacity, 0, None

    def record_write(self, num_tokens):
        if num_tokens > self.capacity:
            raise RuntimeError(f"KV overflow: {num_tokens} tokens, capacity {self.capacity}")
        is_same_step = self._written_in is GPU.step
        self._num_written = max(num_tokens, self._num_written if is_same_step else 0)
        self._written_in = GPU.step

    def set_capacity(self, capacity):
        is_in_use = self._written_in and self._written_in.get("ends_at", 0) > WORLD.now
        if is_in_use and capacity < self._num_written:
            raise RuntimeError(
                f"KV overflow: a running step writes {self._num_written} tokens, "
                f"and the capacity shrinks to {capacity}"
            )
        self.capacity = capacity


class SimulatedGpu:
    def __init__(self):
        self.config, self.step = None, None
        self.busy_until = 0.0
        self.record = {"steps": []}
        self._states, self._draft_states = defaultdict(dict), {}
        self._requests, self._last_draft_lens, self._stale_ids = {}, {}, set()

    def load_model(self, directory):
        """Read `toy.json`, and make `time.perf_counter` return the simulated time."""
        self.config, self._random = toy_model.ToyConfig.load(directory), random.Random(WORLD.rank)
        time.perf_counter = lambda: WORLD.now

    def wait_until(self, timestamp):
        WORLD.now = max(WORLD.now, timestamp)

    def wait_for_wave(self, count_queued):
        """Simulate an idle period, which ends when `count_queued()` reaches the wave's size."""
        WORLD.now = max(WORLD.now, self.busy_until) + 5.0
        path = Path(WAVE_SIZE_FILE)
        while path.exists() and count_queued() < int(path.read_text() or 1):
            time.sleep(0.002)

    def start_step(self, draft_len):
        counts = ("batch_size", "num_drafted", "num_accepted", "num_tokens", "num_draft_passes")
        self.step = dict.fromkeys(counts, 0) | {"draft_len": draft_len, "has_prefill": False}
        self._draft_states = {}

    def run_target(self, request, position, tokens, *, is_prefill):
        """Write `tokens` to the request's KV cache from `position` on, and return their states."""
        step, request_id = self.step, request.py_request_id
        step["num_tokens"] += len(tokens)
        step["has_prefill"] |= is_prefill
        if request.is_dummy:
            return [0] * len(tokens)
        cache = self._states[request_id]
        if self._requests.get(request_id) is not request:
            self._requests[request_id], self._last_draft_lens[request_id] = request, 0
            self._stale_ids.discard(request_id)
            # In disaggregated serving, the context server has computed the prompt's KV cache.
            self._extend_cache(cache, cache, 0, request.get_tokens(0)[:position])
        states = self._extend_cache(cache, cache, position, tokens)
        step["batch_size"] += 1
        if not is_prefill and position + 1 < request.orig_prompt_len + request.max_new_tokens:
            num_drafted = min(step["draft_len"], self._last_draft_lens[request_id])
            matches = [
                toy_model.predict_token(s) == t for s, t in zip(states, tokens[1:], strict=False)
            ]
            step["num_drafted"] += num_drafted
            step["num_accepted"] += [*matches[:num_drafted], False].index(False)
        self._last_draft_lens[request_id] = step["draft_len"]
        if step["draft_len"] == 0:
            self._stale_ids.add(request_id)
        return states

    def run_drafter(self, request_id, position, tokens):
        """Return the draft token that follows each of `tokens`, which start at `position`."""
        cache = self._draft_states.setdefault(request_id, {})
        states = self._extend_cache(cache, self._states[request_id], position, tokens)
        is_stale = request_id in self._stale_ids
        acceptance = self.config.stale_acceptance if is_stale else self.config.acceptance
        return [toy_model.draft_token(state, acceptance) for state in states]

    def draft_block(self, request_id, position, last_token, draft_len):
        """Return `draft_len` draft tokens that follow `last_token`, which is at `position`."""
        tokens = [last_token]
        for offset in range(draft_len):
            tokens += self.run_drafter(request_id, position + offset, tokens[-1:])
        return tokens[1:]

    def launch_step(self, mapping, *, is_graph, is_warmup):
        """Queue the step on the simulated clock, after the other ranks that it depends on."""
        step, config = self.step, self.config
        step_ms = config.compute_step_ms(step["num_tokens"], step["num_draft_passes"])
        step_ms = step_ms / mapping.pp_size + (0 if is_graph else config.eager_ms)
        starts_at = max(self.busy_until, WORLD.now)
        name = f"forward pass at draft length {step['draft_len']}"
        if mapping.pp_rank:
            previous_name, ready_at = WORLD.receive(mapping.pp_group[mapping.pp_rank - 1], "stage")
            if previous_name != name:
                raise RuntimeError(f"deadlock: the stages run a {previous_name} and a {name}")
            starts_at = max(starts_at, ready_at)
        ends_at = starts_at + step_ms * self._random.gauss(1, config.noise) / 1000
        self.busy_until = max(WORLD.allgather(name, ends_at, mapping.tp_group))
        if mapping.pp_rank + 1 < mapping.pp_size:
            WORLD.send((name, self.busy_until), mapping.pp_group[mapping.pp_rank + 1], "stage")
        if not is_warmup:
            step |= {"is_graph": is_graph, "starts_at": starts_at, "ends_at": self.busy_until}
            self.record["steps"].append(step)

    def write_record(self):
        record = self.record | {"num_extension_calls": WORLD.num_extension_calls}
        Path(f"rank{WORLD.rank}.json").write_text(json.dumps(record))

    @staticmethod
    def _extend_cache(cache, fallback_cache, position, tokens):
        state = cache.get(position - 1, fallback_cache.get(position - 1, 0))
        states = [state := toy_model.advance_state(state, token) for token in tokens]
        cache.update(enumerate(states, position))
        return states


GPU = SimulatedGpu()
