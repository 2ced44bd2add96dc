"""A simulated engine: devices with known step latencies, and drafters with known acceptance."""

from collections import deque
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from trtllm_dyndraft.core.auto.policy import AutoPolicy
from trtllm_dyndraft.core.policy import Choice, EngineCapabilities, FixedPolicy, Load, Outcome
from trtllm_dyndraft.core.shapes import BatchDescriptor, BudgetOptions

CHAT = (0.75, 0.54, 0.38, 0.26, 0.18, 0.125, 0.087, 0.06)
SMALL_HEAD = (0.6, 0.33, 0.18, 0.09, 0.045, 0.02, 0.01, 0.005)
LOWER_RANK_PROBS = (0.25, 0.11, 0.07)
GRAPH_SIZES = [1, 2, 4, *range(8, 129, 8), 192, 256]
TREES = BudgetOptions(per_request=True, branches=True, max_match_len=0, max_nodes=64)
RAGGED = BudgetOptions(per_request=True, branches=False, max_match_len=0, max_nodes=9)
ALL_SOURCES = BudgetOptions(per_request=True, branches=True, max_match_len=32, max_nodes=64)

# The GEMM latency of Llama-3.1-8B in bf16 on an H100, in ms by token count.
H100_GEMM_MS = {
    **{1: 5.53, 8: 5.59, 16: 5.64, 24: 5.61, 32: 5.67, 48: 5.77, 64: 5.76, 80: 5.88, 96: 5.95},
    **{112: 6.01, 128: 6.07, 144: 6.2, 160: 6.27, 192: 6.26, 224: 6.9, 256: 7.04, 288: 8.61},
    **{320: 8.07, 384: 9.28, 448: 15.01, 512: 11.74, 640: 15.28, 768: 17.83, 1024: 22.99},
    **{1536: 33.79, 2048: 45.02, 16384: 360.0},
}


def get_geometric_rates(rate):
    return tuple(rate**position for position in range(1, 9))


EASY, HARD = get_geometric_rates(0.9), get_geometric_rates(0.35)


@dataclass
class SimulatedDevice:
    """A latency model that also implements StepTimer."""

    gemm_ms: dict
    cached_token_ms: float
    attention_ms: float
    draft_step_ms: float
    draft_row_ms: float
    drafting_ms: float
    budget_ms: float
    draft_prefill_token_ms: float
    noise: float
    stall_prob: float
    graph_sizes: list | None
    draft_attention_ms: float = 0.0
    budget: BudgetOptions | None = None
    max_draft_steps: int | None = None
    seed: int = 0
    measured: list = field(default_factory=list)

    def __post_init__(self):
        self.rng = np.random.default_rng(self.seed)

    def build_capabilities(self, **changes):
        limits = {
            "min_draft_len": 0,
            "max_draft_len": 8,
            "max_batch_size": 256,
            "max_num_tokens": 8192,
            "max_context_len": 2048,
            "graph_batch_sizes": self.graph_sizes,
            "budget": self.budget,
            "max_draft_steps": self.max_draft_steps,
            "has_ragged_overhead": not self.graph_sizes,
        }
        return EngineCapabilities(**{**limits, **changes})

    def create_auto_policy(self, **changes):
        return AutoPolicy(self.build_capabilities(**changes), None, self)

    def get_true_ms(self, shape, num_cached_tokens, num_prefill_tokens=0):
        tokens = shape.num_target_tokens
        num_draft_steps = shape.draft_len
        if self.max_draft_steps is not None:
            num_draft_steps = min(num_draft_steps, self.max_draft_steps)
        beam = self.budget.get_beam_width(shape) if shape.num_tokens else 1
        draft_step_ms = self.draft_step_ms + self.draft_row_ms * shape.batch_size * beam
        return (
            np.interp(tokens + num_prefill_tokens, list(self.gemm_ms), list(self.gemm_ms.values()))
            + num_cached_tokens
            * (self.cached_token_ms + self.attention_ms * tokens / shape.batch_size)
            + num_draft_steps * (draft_step_ms + num_cached_tokens * self.draft_attention_ms)
            + self.drafting_ms * bool(shape.draft_len)
            + self.budget_ms * bool(shape.num_tokens)
        )

    def sample_jitter(self):
        stall = self.rng.uniform(2, 10) if self.rng.random() < self.stall_prob else 1
        return stall * np.exp(self.noise * self.rng.standard_normal())

    def measure_step_ms(self, shape, context_len):
        step_ms = self.get_true_ms(shape, shape.batch_size * context_len)
        self.measured.append((shape, step_ms))
        return step_ms * min(self.sample_jitter(), self.sample_jitter())

    def measure_draft_prefill_ms(self, num_tokens):
        return self.draft_step_ms + self.draft_prefill_token_ms * num_tokens if num_tokens else 0.0


def create_h100(**changes):
    settings = {
        "gemm_ms": {tokens: ms + 0.6 for tokens, ms in H100_GEMM_MS.items()},
        **{
            "cached_token_ms": 45e-6,
            "attention_ms": 0.0,
            "draft_step_ms": 0.2,
            "draft_row_ms": 0.1 / 256,
        },
        **{"drafting_ms": 0.1, "budget_ms": 0.06, "draft_prefill_token_ms": 0.25e-3},
        **{"noise": 0.003, "stall_prob": 0.0, "graph_sizes": GRAPH_SIZES},
    }
    return SimulatedDevice(**{**settings, **changes})


def create_cpu(**changes):
    settings = {
        "gemm_ms": {0: 12.0, 16384: 12 + 0.3 * 16384},
        **{
            "cached_token_ms": 1.5e-3,
            "attention_ms": 2e-4,
            "draft_step_ms": 0.5,
            "draft_row_ms": 0.03,
        },
        **{"drafting_ms": 0.1, "budget_ms": 0.3, "draft_prefill_token_ms": 0.01},
        **{"noise": 0.1, "stall_prob": 0.02, "graph_sizes": None},
    }
    return SimulatedDevice(**{**settings, **changes})


def _get_conditional_probs(rates):
    rates = np.array([1.0, *rates])
    return np.divide(rates[1:], rates[:-1], out=np.zeros(len(rates) - 1), where=rates[:-1] > 0)


def _propose_candidates(conditional_probs, depth, beam_width, draft_topk):
    """Return a beam search's [requests, candidates] acceptance probabilities, and their depths."""
    beam, rows = np.ones((len(conditional_probs), 1)), []
    for top1_probs in conditional_probs.T[:depth]:
        ranks = np.column_stack([top1_probs, np.outer(1 - top1_probs, LOWER_RANK_PROBS)])[
            :, :draft_topk
        ]
        rows.append((beam[:, :, None] * ranks[:, None]).reshape(len(top1_probs), -1))
        beam = -np.sort(-rows[-1])[:, :beam_width]
    return np.hstack(rows), np.repeat(np.arange(1, depth + 1), [row.shape[1] for row in rows])


@cache
def _get_conditional_probs_by_request(mix, batch_size):
    return np.array(
        [_get_conditional_probs(mix[request % len(mix)]) for request in range(batch_size)]
    )


@dataclass
class SimulatedStep:
    choice: Choice
    emitted: float
    step_ms: float


def compute_goodput(steps):
    """Return expected tokens over true latency, which excludes sampling and timing noise."""
    return 1000 * sum(step.emitted for step in steps) / sum(step.step_ms for step in steps)


def find_best_fixed_goodput(device, batch_size, *mix, context_len=256):
    """Return the goodput of the best fixed length, by exhaustive search."""
    engines = (SimulatedEngine(device, FixedPolicy(length)) for length in range(9))
    return max(
        compute_goodput(engine.run(1, batch_size, *mix, context_len=context_len))
        for engine in engines
    )


def get_draft_lens(steps):
    """Return the draft lengths of the steps that are not probes."""
    return [step.choice.draft_len for step in steps if not step.choice.is_probe]


class SimulatedEngine:
    """Runs a policy. Outcomes arrive one step late, as under overlap."""

    def __init__(self, device, policy, seed=0, confidence_spread=0.0):
        self.device, self.policy = device, policy
        self.rng = np.random.default_rng(seed)
        self.confidence_spread = confidence_spread
        self.in_flight = deque()
        self.num_pending_tokens = 0

    def run(
        self,
        num_steps,
        batch_size,
        *mix,
        context_len=256,
        context_growth=0,
        num_prefill_tokens=0,
        match_len=0,
    ):
        """Run `num_steps`. Request i has the acceptance rates `mix[i % len(mix)]`."""
        conditional_probs = _get_conditional_probs_by_request(mix, batch_size)
        return [
            self._run_step(
                conditional_probs,
                batch_size * (context_len + context_growth * step),
                num_prefill_tokens,
                match_len,
            )
            for step in range(num_steps)
        ]

    def _run_step(self, conditional_probs, num_cached_tokens, num_prefill_tokens, match_len):
        batch_size = len(conditional_probs)
        load = Load(
            batch_size + bool(num_prefill_tokens), batch_size, num_cached_tokens, num_prefill_tokens
        )
        choice = self.policy.choose(load)
        shape = BatchDescriptor(batch_size, choice.draft_len, choice.num_tokens)
        shape = shape if num_prefill_tokens else self._pad_shape(shape)
        step_ms = self.device.get_true_ms(shape, num_cached_tokens, num_prefill_tokens)
        observed_ms = step_ms * self.device.sample_jitter()
        if choice.draft_len:
            step_ms += self.device.measure_draft_prefill_ms(self.num_pending_tokens)
        self.num_pending_tokens = 0 if choice.draft_len else self.num_pending_tokens + batch_size
        if self.confidence_spread:
            size = 1 / self.confidence_spread**2
            conditional_probs = self.rng.beta(
                size * conditional_probs + 1e-3, size * (1 - conditional_probs) + 1e-3
            )
        verified, histogram = self._verify_drafts(shape, conditional_probs, match_len)
        if histogram is None:
            accepted = (self.rng.random((batch_size, 1)) < verified).sum(1)
        else:
            accepted = self.rng.poisson(verified.sum(1))
        drafted = np.full(batch_size, choice.draft_len)
        self.in_flight.append(Outcome(load, choice, drafted, accepted, observed_ms, histogram))
        if len(self.in_flight) > 1:
            self.policy.observe(self.in_flight.popleft())
        return SimulatedStep(choice, batch_size + verified.sum(), step_ms)

    def _pad_shape(self, shape):
        sizes = self.device.graph_sizes or ()
        if not sizes or shape.batch_size > max(sizes):
            return shape
        if hasattr(self.policy, "shapes"):
            sizes = [graph.batch_size for graph in self.policy.shapes if graph[1:] == shape[1:]]
        return shape._replace(batch_size=min(size for size in sizes if size >= shape.batch_size))

    def _verify_drafts(self, shape, conditional_probs, match_len):
        """Return the verified tokens' acceptance probabilities, and the step's histogram."""
        if not shape.num_tokens:
            return conditional_probs[:, : shape.draft_len].cumprod(1), None
        budget, batch_size = self.device.budget, len(conditional_probs)
        acceptance_probs, depths = _propose_candidates(
            conditional_probs, shape.draft_len, budget.get_beam_width(shape), budget.draft_topk
        )
        if match_len:
            # The head's tokens are wrong or duplicate the match, so their probabilities are low.
            match = np.tile(0.97 ** np.arange(1, match_len + 1), (batch_size, 1))
            acceptance_probs, depths = (
                np.hstack([match, acceptance_probs / 30]),
                np.r_[[0] * match_len, depths],
            )
        bins = (-4 * np.log2(acceptance_probs + 1e-12)).astype(int).clip(0, 32)
        flat_indices = (33 * depths + bins).ravel()
        histogram = np.array(
            [
                np.bincount(flat_indices, w, 33 * (shape.draft_len + 1))
                for w in (None, acceptance_probs.ravel())
            ]
        ).reshape(2, -1, 33)[:, :, :32]
        max_nodes = budget.max_nodes if budget.per_request else shape.num_tokens // batch_size
        acceptance_probs = -np.sort(-acceptance_probs)[:, : max_nodes - 1]
        acceptance_probs.flat[
            np.argsort(-acceptance_probs, axis=None)[shape.num_tokens - batch_size :]
        ] = 0
        return acceptance_probs, histogram
