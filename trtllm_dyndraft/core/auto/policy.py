"""The policy of `draft_len_schedule="auto"`: run the shape with the highest predicted goodput.

Goodput is the expected number of emitted tokens divided by the predicted step latency.
"""

from __future__ import annotations

import logging
import math
from functools import lru_cache

import numpy as np

from trtllm_dyndraft.core.auto.acceptance import (
    BudgetAcceptanceEstimator,
    ChainAcceptanceEstimator,
)
from trtllm_dyndraft.core.auto.candidate_shapes import find_candidate_graphs, get_candidate_shapes
from trtllm_dyndraft.core.auto.cost_features import CostFeatures
from trtllm_dyndraft.core.auto.graph_planner import plan_graphs
from trtllm_dyndraft.core.auto.profile import Profile, measure_profile
from trtllm_dyndraft.core.auto.timings import TimingCollector
from trtllm_dyndraft.core.policy import Choice, EngineCapabilities, Load, Outcome
from trtllm_dyndraft.core.shapes import BatchDescriptor, ShapeIndex, StepTimer

logger = logging.getLogger(__name__)

REEVALUATION_INTERVAL = 4
"""The steps for which a choice is reused while the batch size is constant."""
GOODPUT_TOLERANCE = 0.002
"""A smaller relative difference in goodput counts as a tie."""
SWITCH_REGRET = 0.1
"""The cumulative regret, in step latencies, at which the current shape is replaced."""
PROBE_TIME_FRACTION = 0.0075
"""The maximum fraction of the total time that probes may lose."""
PROBE_INTERVAL = 16
DEPTH_PROBE_INTERVAL = 64
"""Longer than `PROBE_INTERVAL`, because the verified positions predict the next one well."""
_COVARIANCE_INFLATION_PER_STEP = 1e-8


class CandidateShapes:
    """The shapes that one batch size can run, by ascending draft length, as parallel arrays."""

    def __init__(self, features: CostFeatures) -> None:
        self.features, shapes = features, features.shapes
        self.indices = {shape[1:]: index for index, shape in enumerate(shapes)}
        """By (draft_len, num_tokens)."""
        self.draft_lens = np.array([shape.draft_len for shape in shapes])
        self.num_tokens = np.array([shape.num_target_tokens for shape in shapes])
        self.has_budget = np.array([bool(shape.num_tokens) for shape in shapes])
        self.needs_budget_probe = self.has_budget.any() & ~self.has_budget
        """True for a chain that competes with budgets: it reports no histogram to update them."""
        unique_lens, self._first_indices = np.unique(self.draft_lens, return_index=True)
        self._unique_lens = unique_lens.tolist()

    def build_choice(self, index: int, goodputs: np.ndarray, is_probe: bool = False) -> Choice:
        """Return the choice of shape `index`. `goodputs` is in tokens per millisecond."""
        shape = self.features.shapes[index]
        max_goodputs = 1000 * np.maximum.reduceat(goodputs, self._first_indices)
        goodputs_by_len = dict(zip(self._unique_lens, max_goodputs.tolist(), strict=True))
        return Choice(shape.draft_len, shape.num_tokens, goodputs_by_len, is_probe)


class AutoPolicy:
    """Predicts the goodput of every shape that the batch can run, and selects the highest.

    With a `timer`, it measures a profile unless given one, and times every planned graph. With
    neither, it learns all latencies from live steps. It reads no clock and no random numbers.
    """

    def __init__(
        self,
        capabilities: EngineCapabilities,
        profile: Profile | None = None,
        timer: StepTimer | None = None,
    ) -> None:
        self.capabilities = capabilities
        self._profile = profile or (measure_profile(timer, capabilities) if timer else Profile())
        collector = TimingCollector(timer, capabilities, self._profile.timings)
        self.shapes = plan_graphs(capabilities, collector)
        """The graphs to capture."""
        self._cost_model = collector.fit_cost_model()
        max_draft_len, rates = capabilities.max_draft_len, self._profile.acceptance_rates
        self._chain_estimator = ChainAcceptanceEstimator(
            max_draft_len, rates, capabilities.drafts_one_step_ahead
        )
        self._budget_estimator = capabilities.budget and BudgetAcceptanceEstimator(
            max_draft_len, capabilities.budget, rates
        )
        self._graphs = ShapeIndex(self.shapes)
        self._graph_sizes = ShapeIndex(BatchDescriptor(s.batch_size, 0) for s in self.shapes)
        cache_size = 96 + max((shape.batch_size for shape in self.shapes), default=0)
        self._get_candidates = lru_cache(cache_size)(self._build_candidates)
        self._current_key: tuple[int, int | None] = (-1, None)
        self._choice = Choice(capabilities.min_draft_len)
        self._batch_size = 0
        self._step = self._last_evaluation_step = self._next_evaluation_step = 0
        self._next_probe_step, self._next_depth_probe_step = PROBE_INTERVAL, DEPTH_PROBE_INTERVAL
        self._regret = self._probe_credit = 0.0

    def choose(self, load: Load) -> Choice:
        if load.num_decoding:
            self._step += 1
            batch_size = load.num_decoding if load.num_prefill_tokens else load.batch_size
            if self._step >= self._next_evaluation_step or batch_size != self._batch_size:
                self._batch_size = batch_size
                self._choice = self._reevaluate_choice(load)
                logger.debug("%s: %s", load, self._choice)
            if self._choice.is_probe or not load.num_prefill_tokens:
                return self._choice
        return self._choose_for_mixed_batch(load)

    def observe(self, outcome: Outcome) -> None:
        load, choice, step_ms = outcome.load, outcome.choice, outcome.step_ms
        # A request may be unable to draft in the step that ends its prefill, which is no rejection.
        num_requests = len(outcome.num_drafted) if load.num_prefill_tokens else load.num_decoding
        if not num_requests:
            return
        if not choice.num_tokens:
            self._chain_estimator.observe_step(outcome, num_requests)
        estimator = self._budget_estimator
        needs_reevaluation = estimator and estimator.observe_step(outcome, num_requests)
        if needs_reevaluation and not self._choice.is_probe:
            self._next_evaluation_step = 0
        if step_ms and 0 < step_ms < math.inf and not load.num_prefill_tokens:
            candidates = self._get_candidates(load.batch_size)
            index = candidates.indices.get((choice.draft_len, choice.num_tokens))
            if index is not None and self._cost_model.observe_step(
                candidates.features, index, load.num_cached_tokens, step_ms
            ):
                self._next_evaluation_step = self._next_probe_step = self._step
                self._next_depth_probe_step = self._step + DEPTH_PROBE_INTERVAL

    def build_profile(self) -> Profile:
        """Return the profile as live steps have updated it. Unmeasured rates are unchanged."""
        rates = self._budget_estimator.get_rates() if self._budget_estimator else []
        rates = rates or self._chain_estimator.get_rates() or self._profile.acceptance_rates
        return Profile(
            identity=self._profile.identity,
            timings=self._cost_model.export_timings(),
            catch_up=self._profile.catch_up,
            budget=self.capabilities.budget,
            max_draft_steps=self.capabilities.max_draft_steps,
            acceptance_rates=rates,
        )

    def _reevaluate_choice(self, load: Load) -> Choice:
        elapsed_steps = self._step - self._last_evaluation_step
        self._last_evaluation_step = self._step
        candidates = self._get_candidates(self._batch_size)
        emitted, step_ms = self._predict_step(candidates, load, load.num_decoding)
        goodputs = emitted / step_ms
        self._probe_credit += elapsed_steps * PROBE_TIME_FRACTION
        index = self._apply_hysteresis(candidates, goodputs, elapsed_steps)
        probe_index = self._select_probe(candidates, load, index, emitted, step_ms)
        is_probe, interval = probe_index != index, min(REEVALUATION_INTERVAL, 1 + self._step // 8)
        num_steps = self._count_probe_steps(candidates, index) if is_probe else interval
        self._next_evaluation_step = self._step + num_steps
        return candidates.build_choice(probe_index, goodputs, is_probe)

    def _apply_hysteresis(
        self, candidates: CandidateShapes, goodputs: np.ndarray, elapsed_steps: int
    ) -> int:
        """Return the current shape's index until its regret is `SWITCH_REGRET`, then the best."""
        best, current = int(goodputs.argmax()), candidates.indices.get(self._current_key)
        if current is not None:
            step_regret = 1 - float(goodputs[current] / goodputs[best])
            self._regret = max(
                self._regret + elapsed_steps * (step_regret - GOODPUT_TOLERANCE), 0.0
            )
            if self._regret < SWITCH_REGRET:
                return current
            if candidates.draft_lens[best] > candidates.draft_lens[current]:
                self._next_depth_probe_step = self._step  # One increase often precedes another.
        self._current_key, self._regret = candidates.features.shapes[best][1:], 0.0
        return best

    def _predict_step(
        self, candidates: CandidateShapes, load: Load, num_requests: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each candidate's expected emitted tokens and its latency."""
        draft_lens = candidates.draft_lens
        accepted = self._chain_estimator.predict_accepted(draft_lens)
        if self._budget_estimator:
            num_draft_tokens = candidates.num_tokens / num_requests - 1
            budget_accepted = self._budget_estimator.predict_accepted(draft_lens, num_draft_tokens)
            accepted = np.where(candidates.has_budget, budget_accepted, accepted)
        step_ms = self._cost_model.predict_step_ms(candidates.features, load.num_cached_tokens)
        if draft_lens[0] == 0:
            # The drafter must write the KV of this step's tokens before it drafts again.
            step_ms[0] += self._profile.catch_up.token_ms * num_requests
        return num_requests * (1 + accepted), step_ms

    def _select_probe(
        self,
        candidates: CandidateShapes,
        load: Load,
        index: int,
        emitted: np.ndarray,
        step_ms: np.ndarray,
    ) -> int:
        """Return the index of a shape to explore instead of shape `index`, or `index` for none.

        In order of priority: a longer draft, a budget, the highest upper confidence bound.
        """
        if self._step < self._next_probe_step:
            return index
        self._cost_model.inflate_covariance(_COVARIANCE_INFLATION_PER_STEP * PROBE_INTERVAL)
        self._next_probe_step = self._step + PROBE_INTERVAL
        goodputs = emitted / step_ms
        is_deeper = candidates.draft_lens > candidates.draft_lens[index]
        is_off = candidates.draft_lens[index] == 0
        needs_budget_probe = candidates.needs_budget_probe[index]
        # Length 0 always probes: with a budget if there is one, else with a chain.
        is_depth_due = (
            not needs_budget_probe if is_off else self._step >= self._next_depth_probe_step
        )
        if is_depth_due and is_deeper.any():
            probe = int((goodputs * is_deeper).argmax())
        elif needs_budget_probe:
            probe = int((goodputs * candidates.has_budget).argmax())
        else:
            stderr_ms = self._cost_model.predict_stderr_ms(
                candidates.features, load.num_cached_tokens, index
            )
            goodput_ucb = emitted / np.maximum(step_ms - 1.5 * stderr_ms, step_ms / 2)
            goodput_ucb[index] = 1.01 * goodputs[index]
            probe = int(goodput_ucb.argmax())
        num_steps = self._count_probe_steps(candidates, index)
        lost_ms = num_steps * (step_ms[probe] - emitted[probe] / goodputs[index])
        cost = max(lost_ms + is_off * self._profile.catch_up.fixed_ms, 0.0) / step_ms[index]
        if probe != index and cost > self._probe_credit:
            return index
        # Cap the remaining credit, so that probes never run in a burst.
        self._probe_credit = min(self._probe_credit - cost, PROBE_TIME_FRACTION * PROBE_INTERVAL)
        if is_deeper[probe]:
            self._next_depth_probe_step = self._step + DEPTH_PROBE_INTERVAL
        return probe

    def _count_probe_steps(self, candidates: CandidateShapes, index: int) -> int:
        """Return the duration of a probe that interrupts shape `index`.

        A probe from length 0, or from chains to a budget, takes one step, unless its drafts are
        verified only in the next.
        """
        is_similar = candidates.draft_lens[index] and not candidates.needs_budget_probe[index]
        return 2 if is_similar or self.capabilities.drafts_one_step_ahead else 1

    def _choose_for_mixed_batch(self, load: Load) -> Choice:
        """Draft beside a prefill while the added tokens cost less than in a decode-only step."""
        capabilities, num_requests = self.capabilities, load.num_decoding or max(load.batch_size, 1)
        candidates, budget = self._get_candidates(num_requests), capabilities.budget
        emitted, step_ms = self._predict_step(candidates, load, num_requests)
        goodputs = emitted / step_ms
        # A mixed batch has no graph of its own shape, so its chains are not padded.
        num_tokens = candidates.num_tokens if budget else num_requests * (candidates.draft_lens + 1)
        if load.num_decoding:
            step_ms = self._cost_model.predict_marginal_ms(
                candidates.features, load.num_cached_tokens, load.num_prefill_tokens, num_tokens
            )
        net_tokens = emitted - goodputs.max() * step_ms
        if budget:
            capacity = max(
                capabilities.max_num_tokens - load.num_prefill_tokens,
                num_requests * (capabilities.max_draft_len + 1),
            )
            exceeds_capacity = num_tokens > min(capacity, num_requests * budget.max_nodes)
            net_tokens[exceeds_capacity & (candidates.draft_lens > 0)] = -np.inf
        return candidates.build_choice(int(net_tokens.argmax()), goodputs)

    def _build_candidates(self, batch_size: int) -> CandidateShapes:
        """Return the candidates. All batch sizes with the same padded size share one object."""
        padded = self._graph_sizes.find_padded_shape(BatchDescriptor(batch_size, 0))
        if padded and padded.batch_size > batch_size:
            return self._get_candidates(padded.batch_size)
        shapes = find_candidate_graphs(self._graphs, batch_size)
        shapes = shapes or get_candidate_shapes(self.capabilities, batch_size, dense_budgets=True)
        return CandidateShapes(self._cost_model.build_features(shapes))
