"""Measures the host time and memory of a million auto decisions at batch 256, on a simulated H100.

python -m benchmarks.decisions
"""

import dataclasses
import time
from types import SimpleNamespace

import psutil

from tests.unittest.core.auto.simulator import ALL_SOURCES, CHAT, SimulatedEngine, create_h100

NUM_ROUNDS, STEPS_PER_ROUND = 10, 100_000


def simulate_outcome(device, policy, choice):
    constant_policy = SimpleNamespace(choose=lambda load: choice, shapes=policy.shapes)
    engine = SimulatedEngine(device, constant_policy)
    engine.run(1, 256, CHAT)
    return engine.in_flight[0]


for name, budget in (("chains", None), ("budget", ALL_SOURCES)):
    device = create_h100(budget=budget)
    policy = device.create_auto_policy()
    engine, outcomes, rss_mib, seconds = SimulatedEngine(device, policy), {}, [], 0.0
    engine.run(50, 256, CHAT)
    load = engine.in_flight[-1].load
    for _ in range(NUM_ROUNDS):
        for _ in range(STEPS_PER_ROUND):
            start_time = time.perf_counter()
            choice = policy.choose(load)
            seconds += time.perf_counter() - start_time
            key = choice.draft_len, choice.num_tokens
            if key not in outcomes:  # Simulating a step takes far longer than deciding it.
                outcomes[key] = simulate_outcome(device, policy, choice)
            outcome = dataclasses.replace(outcomes[key], choice=choice)
            start_time = time.perf_counter()
            policy.observe(outcome)
            seconds += time.perf_counter() - start_time
        rss_mib.append(psutil.Process().memory_info().rss / 2**20)
    step_us = 1e6 * seconds / (NUM_ROUNDS * STEPS_PER_ROUND)
    print(f"{name}: {step_us:.0f} µs a step; memory from {rss_mib[0]:.1f} to {rss_mib[-1]:.1f} MiB")
