"""Reads a block-parallel head's config.json, in the layouts of z-lab, speculators and DeepSpec."""

from typing import Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
)

from trtllm_dyndraft.config.base import format_validation_error
from trtllm_dyndraft.layers.rope import NUM_LOOKAHEAD_POSITIONS
from trtllm_dyndraft.models.config import DecoderConfig, Json
from trtllm_dyndraft.models.decoder import EMBEDDING_LAYER_ID

_LAYOUTS = {  # by `speculators_model_type`, or else by `architectures`
    "dflash": "speculators",
    "dflash2": "speculators",
    "dspark": "speculators",
    "DFlashDraftModel": "z-lab",
    "DFlash2DraftModel": "z-lab",
    "Qwen3DSparkModel": "DeepSpec",
}
_LAYOUT_DEFAULTS: dict[str, Json] = {
    "dflash": {"block_size": 8},
    "dflash2": {"block_size": 8, "is_dflash2": True, "sliding_window_non_causal": True},
    "dspark": {"block_size": 8, "sample_from_anchor": True, "markov_rank": 256},
    "DFlashDraftModel": {"block_size": 16},
    "DFlash2DraftModel": {"block_size": 16, "is_dflash2": True},
    "Qwen3DSparkModel": {"sample_from_anchor": True},
}


class DFlashConfig(BaseModel):
    """The settings that a DFlash, DFlash 2 or DSpark head adds to its `DecoderConfig`."""

    model_config = ConfigDict(frozen=True)

    block_size: int = Field(ge=1, le=NUM_LOOKAHEAD_POSITIONS)
    mask_token_id: NonNegativeInt
    target_layer_ids: tuple[int, ...] = Field(min_length=1)  # as in `Decoder.forward`
    sample_from_anchor: bool = False
    """Whether row j of a block predicts the token after its own position, or the token at it."""
    is_causal: bool | None = None  # None: only the sliding-window layers are causal in a block
    draft_vocab_size: PositiveInt | None = None
    input_embedding_scale: float = 1
    output_multiplier: float = 1
    final_logit_softcapping: NonNegativeFloat = 0

    markov_rank: NonNegativeInt = 0
    markov_head_type: Literal["vanilla"] = "vanilla"

    is_dflash2: bool = False
    conv_kernel_size: PositiveInt = 2
    conv_group_size: PositiveInt = 16
    selector_rank: PositiveInt = 256
    selector_top_k: PositiveInt = 16

    @property
    def first_draft_row(self) -> int:
        """The row of a block that predicts the token after the anchor."""
        return 0 if self.sample_from_anchor else 1

    @property
    def max_draft_len(self) -> int:
        return self.block_size - self.first_draft_row


def find_dflash_kind(raw: Json) -> str | None:
    """Return the key of `_LAYOUTS` that config.json names, or None for another kind of model."""
    names = raw.get("speculators_model_type") or raw.get("architectures")
    names = names if isinstance(names, list) else [names]
    return next((name for name in map(str, names) if name in _LAYOUTS), None)


def flatten_dflash_config(raw: Json, name: str, num_target_layers: int) -> Json:
    """Return the keys of `DecoderConfig` and `DFlashConfig` at one level, for any layout."""
    if (kind := find_dflash_kind(raw)) is None:
        key = "speculators_model_type" if raw.get("speculators_model_type") else "architectures"
        raise ValueError(
            f"{name} has {key}={raw.get(key)!r}, and is not a DFlash or DSpark head that the "
            f"embedded engine runs: expected one of {', '.join(_LAYOUTS)}"
        )
    layout = _LAYOUTS[kind]
    nested_key = "transformer_layer_config" if layout == "speculators" else "dflash_config"
    if not isinstance(nested := raw.get(nested_key) or {}, dict):
        raise ValueError(f"{name}/config.json: {nested_key}={nested!r} must be an object")
    settings = {"model_type": "qwen3"} | _LAYOUT_DEFAULTS[kind]
    for source in (raw, nested):  # A null sliding_window overrides the default of the model type.
        settings |= {k: v for k, v in source.items() if v is not None or k == "sliding_window"}
    settings.pop("target_hidden_size", None)  # The head shares the target's embedding.
    if "layer_types" not in settings and settings["model_type"] != "qwen3":
        settings["sliding_window"] = None

    if layout == "speculators":  # It numbers layer inputs, and its full layers are never causal.
        if isinstance(layer_ids := settings.get("aux_hidden_state_layer_ids"), list):
            layer_ids = [i + EMBEDDING_LAYER_ID if type(i) is int else i for i in layer_ids]
        is_causal = False if settings.get("sliding_window_non_causal") else None
        return settings | {"target_layer_ids": layer_ids, "is_causal": is_causal}

    for key in nested.keys() - {*DFlashConfig.model_fields, "causal"}:
        if nested[key]:
            raise ValueError(
                f"{name} sets dflash_config.{key}={nested[key]!r}, which the embedded engine does "
                "not implement"
            )
    if layout == "DeepSpec" and "sliding_attention" in str(settings.get("layer_types")):
        raise ValueError(f"{name}: layer_types must all be full_attention in a {kind}")
    if "causal" in settings:
        settings.setdefault("is_causal", settings["causal"])
    if layout == "z-lab" and isinstance(num_layers := settings.get("num_hidden_layers"), int):
        settings.setdefault("target_layer_ids", _spread_layer_ids(num_layers, num_target_layers))
    return settings


def parse_dflash_config(
    settings: Json, name: str, layers: DecoderConfig, target: DecoderConfig
) -> DFlashConfig:
    """Validate flat `settings` against the head's own `layers`, and against its `target`."""
    try:
        config = DFlashConfig.model_validate(settings)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        raise ValueError(
            f"The embedded engine cannot run {name} with {key}={settings.get(key)!r}: "
            f"{format_validation_error(error)}"
        ) from None
    has_sliding_layers = layers.sliding_layers or "sliding_attention" in settings.get(
        "layer_types", ()
    )
    valid_layer_ids = range(EMBEDDING_LAYER_ID, target.num_layers)
    requirements = {
        "block_size": (config.max_draft_len > 0, "must leave a row for a draft token"),
        "mask_token_id": (
            config.mask_token_id < target.vocab_size,
            f"must be below the target's vocab_size={target.vocab_size}",
        ),
        "target_layer_ids": (
            all(layer_id in valid_layer_ids for layer_id in config.target_layer_ids),
            f"must be among the target's layers, 0 to {target.num_layers - 1}",
        ),
        "sliding_window": (
            not has_sliding_layers or (layers.sliding_window or 0) >= config.block_size,
            f"must be enabled, and at least block_size={config.block_size}, for sliding_attention",
        ),
        "markov_rank": (not (config.is_dflash2 and config.markov_rank), "must be 0 in DFlash 2"),
        "conv_group_size": (
            not config.is_dflash2 or layers.hidden_size % config.conv_group_size == 0,
            f"must divide hidden_size={layers.hidden_size}",
        ),
    }
    for key, (is_met, requirement) in requirements.items():
        if not is_met:
            raise ValueError(f"{name}: {key}={settings.get(key)!r} {requirement}")
    return config


def _spread_layer_ids(count: int, num_target_layers: int) -> list[int]:
    """Return z-lab's default: `count` layers from 1 to the third last, or the middle one alone."""
    if count == 1:
        return [num_target_layers // 2]
    return [round(1 + index * (num_target_layers - 4) / (count - 1)) for index in range(count)]
