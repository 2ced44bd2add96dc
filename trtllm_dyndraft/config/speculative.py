"""The `speculative_config` classes: which drafter runs, and how its length is chosen."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from trtllm_dyndraft.config.base import ConfigBase, format_unsupported
from trtllm_dyndraft.config.schedule import parse_schedule, validate_schedule
from trtllm_dyndraft.config.upstream_fields import AUTO_SCHEDULE, SPECULATIVE_CONFIG
from trtllm_dyndraft.paths import UserPath

MAX_TREE_NODES = 64
"""The maximum tokens that one request verifies with a token budget, the root included."""


def _validate_rates(rates: list[float]) -> list[float]:
    if not all(high >= low for high, low in pairwise([1.0, *rates, 0.0])):
        raise ValueError(f"must be in [0, 1] and non-increasing, got {reprlib.repr(rates)}")
    return rates


AcceptanceRates = Annotated[list[float], AfterValidator(_validate_rates)]
"""The unconditional acceptance probability of draft position 1, 2, ... Later ones have 0."""

LoadFormat = Annotated[Literal["auto", "dummy"], BeforeValidator(lambda name: str(name).lower())]


class AutoDraftConfig(ConfigBase):
    """Settings for `draft_len_schedule="auto"`. A feature applies if the engine supports it."""

    min_draft_len: NonNegativeInt = 0
    per_request: bool = True
    """Share one token budget across the batch, so that requests get different lengths."""
    suffix_match: bool = True
    """Also propose what followed an earlier occurrence of the request's latest tokens."""
    branches: bool = True
    """Also propose the head's lower-ranked choices, as a tree."""
    max_graphs: PositiveInt = 256
    """The maximum number of CUDA graphs that auto captures."""
    load_profile: UserPath | None = None
    """A saved cost profile to start from, instead of measuring one."""
    save_profile: UserPath | None = None
    """Where to write the cost profile and the learned acceptance at shutdown."""


class DecodingBaseConfig(ConfigBase):
    """The settings that all drafters share."""

    decoding_type: str
    max_draft_len: PositiveInt | None = None
    max_total_draft_tokens: PositiveInt | None = None
    """Under auto, one request's maximum draft tokens. Unset: 32 for a match, 63 for a tree."""
    speculative_model: str | Path | None = Field(
        None, validation_alias=AliasChoices("speculative_model", "speculative_model_dir")
    )
    load_format: LoadFormat | None = None
    draft_len_schedule: dict[int, int] | Literal["auto"] | None = None
    max_concurrency: PositiveInt | None = None
    auto_config: AutoDraftConfig = AutoDraftConfig()
    rejection_sample_method: Literal["match", "standard", "block", "synthetic"] = "match"
    synthetic_acceptance_rates: AcceptanceRates | None = None
    quantize_drafter: bool = True
    """On a Hopper GPU, run the drafter in FP8. The output cannot change."""

    required_fields: ClassVar[tuple[str, ...]] = ("max_draft_len",)
    upstream_fields = SPECULATIVE_CONFIG

    @property
    def is_auto(self) -> bool:
        return self.draft_len_schedule == "auto"

    @property
    def schedule(self) -> dict[int, int] | None:
        """The static table, whether it was given as one or as `max_concurrency`."""
        if self.max_concurrency and self.max_draft_len:
            return {self.max_concurrency: self.max_draft_len}
        return self.draft_len_schedule if isinstance(self.draft_len_schedule, dict) else None

    def copy_with(self, **changes: Any) -> DecodingBaseConfig:
        """Return a validated copy with some settings replaced."""
        return type(self)(**{**self.model_dump(exclude_unset=True), **changes})

    def get_ignored_keys(self, prefix: str = "") -> Iterator[str]:
        yield from super().get_ignored_keys(prefix)
        if not self.is_auto and self.max_total_draft_tokens not in (None, self.max_draft_len):
            setting = f"{prefix}max_total_draft_tokens={self.max_total_draft_tokens}"
            raise ValueError(format_unsupported(f"{setting} without {AUTO_SCHEDULE}"))

    @model_validator(mode="before")
    @classmethod
    def _convert_rejection_sampling(cls, values: Any) -> Any:
        """TensorRT-LLM's `use_rejection_sampling` selects the method that we call "standard"."""
        if not isinstance(values, Mapping) or "use_rejection_sampling" not in values:
            return values
        values = dict(values)
        is_enabled = values.pop("use_rejection_sampling")
        if not isinstance(is_enabled, bool):
            raise ValueError(f"use_rejection_sampling={is_enabled!r}: expected true or false")
        if is_enabled and values.setdefault("rejection_sample_method", "standard") == "match":
            raise ValueError(
                'use_rejection_sampling=True contradicts rejection_sample_method="match": keep one'
            )
        return values

    @field_validator("draft_len_schedule", mode="before")
    @classmethod
    def _parse_schedule(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            return parse_schedule(value)
        if value is not None and str(value).strip().lower() != "auto":
            raise ValueError(f'use "auto" or a table such as {{4: 4, 8: 2}}, not {value!r}')
        return value and "auto"

    @model_validator(mode="after")
    def _validate_fields(self) -> DecodingBaseConfig:
        for key in self.required_fields:
            if getattr(self, key) is None:
                raise ValueError(f"{self.decoding_type} decoding needs {key}")
        if self.max_concurrency and self.draft_len_schedule is not None:
            raise ValueError(
                "max_concurrency and draft_len_schedule are both set: keep one "
                "(max_concurrency=c means draft_len_schedule={c: max_draft_len})"
            )
        if isinstance(self.draft_len_schedule, dict):
            self.draft_len_schedule = validate_schedule(self.draft_len_schedule, self.max_draft_len)
        if (self.rejection_sample_method == "synthetic") != bool(self.synthetic_acceptance_rates):
            raise ValueError(
                'rejection_sample_method="synthetic" and synthetic_acceptance_rates go together: '
                "set both or neither"
            )
        if self.is_auto:
            self._validate_auto()
        elif self.auto_config != AutoDraftConfig():
            raise ValueError('auto_config needs draft_len_schedule="auto"')
        return self

    def _validate_auto(self) -> None:
        if getattr(self, "acceptance_rate_window_size", None):
            raise ValueError(
                'draft_len_schedule="auto" replaces the acceptance gate, which turns speculation '
                "off permanently: remove acceptance_rate_window_size and acceptance_rate_threshold"
            )
        min_draft_len, max_draft_len = self.auto_config.min_draft_len, self.max_draft_len
        if max_draft_len is not None and min_draft_len > max_draft_len:
            raise ValueError(
                f"auto_config.min_draft_len={min_draft_len} "
                f"must be <= max_draft_len={max_draft_len}"
            )
        for key in ("max_draft_len", "max_total_draft_tokens"):
            if (value := getattr(self, key) or 0) >= MAX_TREE_NODES:
                raise ValueError(
                    f"{key} may be at most {MAX_TREE_NODES - 1} under auto, got {value}"
                )
        if (self.max_total_draft_tokens or MAX_TREE_NODES) < (max_draft_len or 0):
            raise ValueError(
                f"max_total_draft_tokens={self.max_total_draft_tokens} must be >= "
                f"max_draft_len={max_draft_len}"
            )


class Eagle3DecodingConfig(DecodingBaseConfig):
    """Draft with an EAGLE-3 head: a directory, a hub name, or `builtin:NAME`."""

    decoding_type: Literal["Eagle3", "Eagle"] = "Eagle3"
    eagle3_layers_to_capture: set[Annotated[int, Field(ge=-1)]] | None = None
    """The target's layers whose outputs feed the head. Unset: those that the head names."""

    required_fields = ("max_draft_len", "speculative_model")


EagleDecodingConfig = Eagle3DecodingConfig
"""TensorRT-LLM's PyTorch backend also runs this config as EAGLE-3."""


class MTPDecodingConfig(DecodingBaseConfig):
    """Draft with the target's multi-token prediction heads, or those of `speculative_model`."""

    decoding_type: Literal["MTP"] = "MTP"
    use_mtp_vanilla: bool = False
    """Use each head once, even where the checkpoint has only one that could be reused."""

    required_fields = ()

    @model_validator(mode="before")
    @classmethod
    def _convert_layer_count(cls, values: Any) -> Any:
        """`num_nextn_predict_layers` is TensorRT-LLM's deprecated name for `max_draft_len`."""
        if isinstance(values, Mapping) and "num_nextn_predict_layers" in values:
            values = dict(values)
            values.setdefault("max_draft_len", values.pop("num_nextn_predict_layers"))
        return values


class BlockDecodingConfig(DecodingBaseConfig):
    """The settings of heads that draft a block in one forward pass. Unset: the head's own."""

    mask_token_id: NonNegativeInt | None = None
    target_layer_ids: list[Annotated[int, Field(ge=-1)]] | None = None
    """The target's layers whose outputs feed the head, in order. -1 is the embedding layer."""


class DFlashDecodingConfig(BlockDecodingConfig):
    """Draft with the DFlash or DFlash 2 head in `speculative_model`."""

    decoding_type: Literal["DFlash"] = "DFlash"

    required_fields = ("max_draft_len", "speculative_model")


class DSparkDecodingConfig(BlockDecodingConfig):
    """Draft with the DSpark head in `speculative_model`. TensorRT-LLM also reads the target's."""

    decoding_type: Literal["DSpark"] = "DSpark"
    block_size: PositiveInt | None = None
    markov_rank: NonNegativeInt | None = None
    """0 disables the Markov head."""
    markov_head_type: Literal["vanilla", "gated", "rnn"] | None = None


class DraftTargetDecodingConfig(DecodingBaseConfig):
    """Draft with a smaller model that has the target's vocabulary."""

    decoding_type: Literal["Draft_Target", "DraftTarget"] = "Draft_Target"

    required_fields = ("max_draft_len", "speculative_model")


class NGramDecodingConfig(DecodingBaseConfig):
    """Draft what followed an earlier occurrence of the request's latest tokens."""

    decoding_type: Literal["NGram"] = "NGram"
    min_matching_ngram_size: PositiveInt = 1
    max_matching_ngram_size: PositiveInt = 2
    is_use_oldest: bool = True
    is_public_pool: bool = False
    """Match against other requests too. Only TensorRT-LLM can."""

    def get_ignored_keys(self, prefix: str = "") -> Iterator[str]:
        yield from super().get_ignored_keys(prefix)
        if self.is_public_pool:
            yield prefix + "is_public_pool"

    @model_validator(mode="after")
    def _validate_ngram_sizes(self) -> NGramDecodingConfig:
        if self.min_matching_ngram_size > self.max_matching_ngram_size:
            raise ValueError(
                f"min_matching_ngram_size={self.min_matching_ngram_size} must be <= "
                f"max_matching_ngram_size={self.max_matching_ngram_size}"
            )
        return self


SpeculativeConfig = Annotated[
    Eagle3DecodingConfig
    | MTPDecodingConfig
    | DFlashDecodingConfig
    | DSparkDecodingConfig
    | DraftTargetDecodingConfig
    | NGramDecodingConfig,
    Field(discriminator="decoding_type"),
]
