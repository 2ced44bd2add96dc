"""The profile of one model on one device: its file format, predictions and measurement."""

from __future__ import annotations

import codecs
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, product
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from trtllm_dyndraft.config.base import format_validation_error
from trtllm_dyndraft.config.speculative import AcceptanceRates
from trtllm_dyndraft.core.auto.candidate_shapes import get_candidate_shapes
from trtllm_dyndraft.core.auto.cost_features import TOKEN_BUCKETS
from trtllm_dyndraft.core.auto.cost_model import CostModel, DraftPrefillCost, Timing
from trtllm_dyndraft.core.auto.identity import validate_identity
from trtllm_dyndraft.core.auto.timings import TimingCollector
from trtllm_dyndraft.core.policy import EngineCapabilities
from trtllm_dyndraft.core.shapes import BatchDescriptor, BudgetOptions, StepTimer
from trtllm_dyndraft.paths import publish_text

_MAX_EAGER_PROFILING_MS = 900.0
"""Without graphs, measuring stops once the timed steps add up to this."""
_LATENCY_FIELDS = ("timings", "catch_up", "budget", "max_draft_steps")
MAX_PROFILE_BYTES = 16 << 20


class Profile(BaseModel):
    """Measured step times and learned acceptance."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    version: Literal[1] = 1
    identity: dict[str, str] = {}
    """The settings that the timings depend on. See `core.auto.identity`."""
    timings: list[Timing] = []
    catch_up: DraftPrefillCost = DraftPrefillCost()
    budget: BudgetOptions | None = None
    """The options under which the shapes with a token budget ran."""
    max_draft_steps: int | None = Field(None, ge=0, le=2**31, exclude_if=lambda n: n is None)
    """See `EngineCapabilities.max_draft_steps`."""
    acceptance_rates: AcceptanceRates = []
    """Each chain position's unconditional acceptance rate. Empty until chains have run."""

    def save(self, path: str | Path) -> None:
        publish_text(Path(path), self.model_dump_json(indent=1))

    def update_file(self, path: Path) -> None:
        """Save, keeping the stored timings or acceptance rates where this profile has none.

        A stored profile with another identity is replaced entirely.
        """
        kept_fields = [] if self.acceptance_rates else ["acceptance_rates"]
        kept_fields += () if self.timings else _LATENCY_FIELDS
        kept = {}
        # Reading a stream, such as /dev/stdout, would block.
        if path.is_file():
            with suppress(OSError, ValueError):
                stored = Profile.load(path, self.identity)
                kept = {name: getattr(stored, name) for name in kept_fields}
        self.model_copy(update=kept).save(path)

    @classmethod
    def load(cls, path: str | Path, identity: Mapping[str, str] | None = None) -> Profile:
        """Read a saved profile. Raise ValueError if it is invalid or differs from `identity`."""
        with Path(path).open("rb") as file:
            content = file.read(MAX_PROFILE_BYTES + 1)
        if len(content) > MAX_PROFILE_BYTES:
            raise ValueError(f"{path} is not a profile: it exceeds {MAX_PROFILE_BYTES >> 20} MiB")
        try:
            profile = cls.model_validate_json(content.removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            raise ValueError(
                f"{path} is not a version 1 profile: {format_validation_error(error)}"
            ) from None
        if "version" not in profile.model_fields_set:
            raise ValueError(f"{path} is not a profile: it has no version")
        validate_identity(path, profile.identity, identity or {})
        return profile

    def step_ms(self, batch_size: int, draft_len: int, context_len: int) -> float:
        """Return the latency of a step that verifies `draft_len` tokens for each request."""
        if not self.timings:
            raise ValueError("the profile holds no step times: save it after the engine has run")
        return self._cost_model.predict_shape_ms(
            BatchDescriptor(batch_size, draft_len), context_len
        )

    def goodput(
        self,
        batch_size: int,
        draft_len: int,
        context_len: int,
        acceptance_rates: Sequence[float] | None = None,
    ) -> float:
        """Return that step's expected tokens per second. The rates default to the profile's."""
        rates = self.acceptance_rates if acceptance_rates is None else acceptance_rates
        if draft_len and not rates:
            raise ValueError("the profile holds no acceptance rates: pass acceptance_rates")
        step_ms = self.step_ms(batch_size, draft_len, context_len)
        return 1000 * batch_size * (1 + sum(rates[:draft_len])) / step_ms

    @cached_property
    def _cost_model(self) -> CostModel:
        return CostModel(self.timings, self.budget, self.max_draft_steps)


def measure_profile(
    timer: StepTimer, capabilities: EngineCapabilities, identity: Mapping[str, str] | None = None
) -> Profile:
    """Time shapes that separate the cost features, then one shape for each token bucket."""
    collector, graph_sizes = TimingCollector(timer, capabilities), capabilities.graph_batch_sizes
    max_batch_size = min(
        capabilities.max_batch_size, max(graph_sizes or [capabilities.max_batch_size])
    )
    points = chain(
        _list_feature_points(capabilities, max_batch_size),
        _list_bucket_points(capabilities, max_batch_size),
    )
    for shape, context_len in dict.fromkeys(points):
        step_ms = [timing.step_ms for timing in collector.measured.values()]
        if not graph_sizes and len(step_ms) >= 6 and sum(step_ms) > _MAX_EAGER_PROFILING_MS:
            break
        if shape.num_target_tokens <= capabilities.max_num_tokens:
            collector.measure_shape(shape, context_len)
    # One timing determines each segment, so a stall would go undetected: time each graph twice.
    for shape, context_len in list(collector.measured) if graph_sizes else ():
        collector.measure_shape(shape, context_len)
    num_tokens = min(capabilities.max_num_tokens, 4096 if graph_sizes else 256)
    fixed_ms = timer.measure_draft_prefill_ms(1)
    token_ms = max(timer.measure_draft_prefill_ms(num_tokens) - fixed_ms, 0.0) / num_tokens
    return Profile(
        identity=dict(identity or {}),
        timings=list(collector.measured.values()),
        catch_up=DraftPrefillCost(fixed_ms=fixed_ms, token_ms=token_ms),
        budget=capabilities.budget,
        max_draft_steps=capabilities.max_draft_steps,
    )


def _list_feature_points(
    capabilities: EngineCapabilities, max_batch_size: int
) -> Iterator[tuple[BatchDescriptor, int]]:
    """Yield (shape, context_len) pairs that vary one factor at a time, most informative first."""
    short_context, max_draft_len = capabilities.typical_context_len, capabilities.max_draft_len
    long_context = min(capabilities.max_context_len, 8 * short_context)
    large_batch = min(max_batch_size, 64 if capabilities.graph_batch_sizes else 8)
    medium_batch, medium_draft_len = max(large_batch // 4, 1), min(max_draft_len, 3)
    for batch_size, draft_len, context_len in (
        (1, 0, short_context),
        (1, max_draft_len, short_context),
        (large_batch, 0, short_context),
        (large_batch, medium_draft_len, short_context),
        (large_batch, 0, long_context),
        (large_batch, medium_draft_len, long_context),
        (1, 1, short_context),
        (medium_batch, medium_draft_len, short_context),
        (large_batch, 1, short_context),
        (1, medium_draft_len, short_context),
    ):
        yield BatchDescriptor(batch_size, draft_len), context_len
    # The same budget at two depths separates draft steps from target tokens.
    batches = (1, short_context), (large_batch, short_context), (large_batch, long_context)
    for (batch_size, context_len), draft_len in product(batches, (1, max_draft_len)):
        num_tokens = batch_size * (16 if batch_size == 1 else 4)
        candidates = get_candidate_shapes(capabilities, batch_size)
        if shapes := [s for s in candidates if s.draft_len == draft_len and s.num_tokens]:
            yield min(shapes, key=lambda s: abs(s.num_target_tokens - num_tokens)), context_len


def _list_bucket_points(
    capabilities: EngineCapabilities, max_batch_size: int
) -> Iterator[tuple[BatchDescriptor, int]]:
    """Yield a (shape, context_len) for each token bucket: the shortest chains, else a budget."""
    candidates = get_candidate_shapes(capabilities, max_batch_size)
    for num_tokens in TOKEN_BUCKETS:
        widths = range(math.ceil(num_tokens / max_batch_size), capabilities.max_draft_len + 2)
        chains = (BatchDescriptor(num_tokens // n, n - 1) for n in widths if num_tokens % n == 0)
        budgets = (shape for shape in candidates if shape.num_tokens == num_tokens)
        shape = next(chain(chains, budgets), None)
        # With graphs, latency is flat below 16 tokens, and graph planning times those shapes.
        if shape and (num_tokens >= 16 or not capabilities.graph_batch_sizes):
            yield shape, capabilities.typical_context_len
