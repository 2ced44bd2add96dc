"""Auto for an engine whose drafter does not recover from draft length 0.

A request that has run a step at length 0 is stale: its drafts are rejected until it ends. So
length 0 is never probed, and its saving must first outweigh the loss that it may cause later.
"""

from __future__ import annotations

import math
from dataclasses import replace

from trtllm_dyndraft.core.auto.cost_features import CostFeatures
from trtllm_dyndraft.core.auto.policy import PROBE_TIME_FRACTION, AutoPolicy
from trtllm_dyndraft.core.auto.profile import Profile
from trtllm_dyndraft.core.policy import Choice, EngineCapabilities, Load, Outcome
from trtllm_dyndraft.core.shapes import BatchDescriptor, ShapeIndex

MIN_SAVING_STEPS = 3
"""The net saving, in step latencies, at which length 0 starts."""
MAX_SAVING_STEPS = 64
"""The largest net saving that offsets later losses."""
PROBE_STEPS = 8
"""The duration of a probe of length 1. It needs fresh requests."""


class StaleAwareAutoPolicy(AutoPolicy):
    """The base class chooses among lengths from 1, and this class between that choice and 0.

    It keeps a balance: the time that length 0 saves, or would have saved, at loads where it is
    faster, minus the time that stale requests lose at loads where drafting is faster.
    `Outcome.num_drafted` and `num_accepted` must leave out stale requests.
    """

    def __init__(self, capabilities: EngineCapabilities, profile: Profile | None = None) -> None:
        self._allows_zero = capabilities.min_draft_len == 0
        sizes = sorted(capabilities.graph_batch_sizes or (), reverse=True)
        max_zero_graphs = capabilities.max_graphs // 4 if self._allows_zero else 0
        stride = math.ceil(len(sizes) / max_zero_graphs) if max_zero_graphs else 0
        zero_shapes = [BatchDescriptor(size, 0) for size in sizes[::stride]] if stride else []
        self._allows_zero &= bool(zero_shapes or not sizes)
        drafting_capabilities = replace(
            capabilities,
            min_draft_len=max(capabilities.min_draft_len, 1),
            max_graphs=capabilities.max_graphs - len(zero_shapes),
        )
        super().__init__(drafting_capabilities, profile)
        self.shapes = [*self.shapes, *zero_shapes]
        self._zero_graphs = ShapeIndex(zero_shapes)
        self._features: dict[BatchDescriptor, CostFeatures] = {}
        self._drafting_choice: Choice | None = None
        self._goodputs: dict[int, float] = {}
        self._balance_s = self._zero_probe_credit = 0.0
        self._num_probe_steps = 0
        self._probed_shapes: set[BatchDescriptor] = set()

    def choose(self, load: Load) -> Choice:
        choice = super().choose(load)
        if not (self._allows_zero and choice.goodputs):
            return choice
        if choice is not self._drafting_choice:
            self._drafting_choice = choice
            self._goodputs = {0: self._predict_zero_goodput(load, choice), **choice.goodputs}
        prefers_zero = self._update_balance(load, self._goodputs[0], max(choice.goodputs.values()))
        # If every request is stale already, length 0 costs nothing.
        is_all_stale = 0 < load.num_stale == load.num_decoding and not load.num_prefill_tokens
        if prefers_zero and self._is_probing(load):
            return Choice(
                1 if 1 in choice.goodputs else choice.draft_len, None, self._goodputs, True
            )
        if prefers_zero or is_all_stale:
            return Choice(0, goodputs=self._goodputs)
        return replace(choice, goodputs=self._goodputs)

    def observe(self, outcome: Outcome) -> None:
        load, step_ms = outcome.load, outcome.step_ms
        if outcome.choice.draft_len:
            num_fresh = len(outcome.num_drafted)
            super().observe(replace(outcome, load=replace(load, num_decoding=num_fresh)))
            return
        self._chain_estimator.observe_step(outcome, load.num_decoding)
        if step_ms and step_ms > 0 and load.num_decoding and not load.num_prefill_tokens:
            features = self._get_zero_features(load.batch_size, 1)
            self._cost_model.observe_step(features, 0, load.num_cached_tokens, step_ms)

    def _predict_zero_goodput(self, load: Load, choice: Choice) -> float:
        """Return an upper confidence bound, since length 0 is measured only once it is chosen.

        The bound is narrow, since a wrong choice lasts until the batch's requests end.
        """
        num_requests = load.num_decoding or max(load.batch_size, 1)
        features = self._get_zero_features(num_requests, choice.draft_len)
        step_ms = self._cost_model.predict_step_ms(features, load.num_cached_tokens)[0]
        stderr_ms = self._cost_model.predict_stderr_ms(features, load.num_cached_tokens, 1)[0]
        return float(1000 * num_requests / max(step_ms - stderr_ms / 4, step_ms / 2))

    def _update_balance(self, load: Load, zero_goodput: float, drafting_goodput: float) -> bool:
        """Add this step's saving or loss to the balance. Return whether length 0 pays."""
        saving_per_token_s = 1 / drafting_goodput - 1 / zero_goodput
        if saving_per_token_s <= 0:
            # Fresh requests would also lose at length 0, but they only use up a positive balance.
            fresh_loss_s = -saving_per_token_s * (load.num_decoding - load.num_stale)
            self._balance_s -= min(fresh_loss_s, max(self._balance_s, 0.0))
            self._balance_s += saving_per_token_s * load.num_stale
            return False
        step_s = max(load.batch_size, 1) / zero_goodput
        self._balance_s += saving_per_token_s * load.num_decoding
        self._balance_s = min(self._balance_s, MAX_SAVING_STEPS * step_s)
        # A probe loses `saving_per_token_s * zero_goodput` of a step latency in each step.
        relative_loss = max(saving_per_token_s * zero_goodput, 0.02)
        self._zero_probe_credit += PROBE_TIME_FRACTION / relative_loss
        return self._balance_s >= MIN_SAVING_STEPS * step_s

    def _is_probing(self, load: Load) -> bool:
        """Return whether to draft in this step, although length 0 is predicted to be faster.

        Length 1 is measured before a batch size first runs at 0, and later to detect a rise in
        acceptance.
        """
        shape = self._get_zero_features(max(load.batch_size, 1), 1).shapes[0]
        if shape not in self._probed_shapes and load.num_stale < load.num_decoding:
            self._probed_shapes.add(shape)
            self._num_probe_steps = PROBE_STEPS
        elif load.num_prefill_tokens and self._zero_probe_credit >= PROBE_STEPS:
            self._zero_probe_credit, self._num_probe_steps = 0.0, PROBE_STEPS
        elif not load.num_prefill_tokens and load.num_stale == load.num_decoding:
            self._num_probe_steps = 0
        self._num_probe_steps -= 1
        return self._num_probe_steps >= 0

    def _get_zero_features(self, batch_size: int, draft_len: int) -> CostFeatures:
        """Return the features of the padded shapes at length 0 and at `draft_len`."""
        key = BatchDescriptor(batch_size, draft_len)
        if key not in self._features:
            zero = BatchDescriptor(batch_size, 0)
            shapes = [
                self._zero_graphs.find_padded_shape(zero) or zero,
                self._graphs.find_padded_shape(key) or key,
            ]
            self._features[key] = self._cost_model.build_features(shapes)
        return self._features[key]
