"""Length 0 on an engine whose drafter does not recover from it."""

import numpy as np

from trtllm_dyndraft.core.auto.staleness import StaleAwareAutoPolicy
from trtllm_dyndraft.core.policy import EngineCapabilities, Load, Outcome


class SimulatedEngine:
    """Drafting is faster below about 64 requests at acceptance 0.6, and always at 0.97."""

    def __init__(self):
        sizes = [1, 4, 16, 64, 256]
        capabilities = EngineCapabilities(0, 4, 256, 4096, 2048, sizes, drafts_one_step_ahead=True)
        self.policy, self.acceptance = StaleAwareAutoPolicy(capabilities), 0.6
        self._random, self._num_fresh = np.random.default_rng(0), 0

    def run_steps(self, batch_size, num_steps, *, num_new):
        """Prefill `num_new` requests, then decode. Return the draft length of each step."""
        num_old, draft_lens = batch_size - num_new, []
        num_stale = max(num_old - self._num_fresh, 0)
        for step in range(num_steps):
            load = Load(batch_size, batch_size, 0, 0, num_stale)
            if num_new and step == 0:
                load = Load(batch_size, num_old, 0, 10 * num_new, num_stale)
            choice = self.policy.choose(load)
            draft_len = choice.draft_len
            num_drafted = min([draft_len, *draft_lens[-1:]])
            count = load.num_decoding - num_stale if num_drafted else 0
            accepted = (self._random.geometric(1 - self.acceptance, count) - 1).clip(0, num_drafted)
            step_ms = 8 + 0.12 * batch_size * (draft_len + 1) + 0.25 * draft_len
            self.policy.observe(
                Outcome(load, choice, np.full(count, num_drafted), accepted, step_ms)
            )
            num_stale = num_stale if draft_len else batch_size
            draft_lens.append(draft_len)
        self._num_fresh = batch_size - num_stale
        return draft_lens


def test_length_zero_is_never_probed_where_drafting_is_faster():
    assert min(SimulatedEngine().run_steps(4, 2000, num_new=4)) > 0


def test_a_sustained_high_load_turns_speculation_off_and_a_new_request_turns_it_on():
    engine = SimulatedEngine()
    engine.run_steps(64, 50, num_new=64)
    assert set(engine.run_steps(256, 200, num_new=256)[60:]) == {0}
    assert min(engine.run_steps(1, 50, num_new=1)) > 0


def test_short_bursts_do_not_spoil_the_long_requests_that_outlive_them():
    engine, num_spoiled = SimulatedEngine(), 0
    for _ in range(12):
        engine.run_steps(4, 20, num_new=4)
        engine.run_steps(256, 30, num_new=252)
        num_spoiled += 0 in engine.run_steps(4, 600, num_new=0)
    assert 1 <= num_spoiled <= 2


def test_a_rise_in_acceptance_is_detected_while_speculation_is_off():
    engine = SimulatedEngine()
    engine.acceptance = 0.1
    assert engine.run_steps(64, 200, num_new=64)[-1] == 0
    engine.acceptance = 0.97
    draft_lens = [engine.run_steps(64, 100, num_new=64) for _ in range(8)]
    assert min(draft_lens[-1]) > 0
