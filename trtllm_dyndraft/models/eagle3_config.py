"""Reads an EAGLE-3 head's config.json, in the layouts of EAGLE, SpecForge and speculators."""

from collections.abc import Sequence

from trtllm_dyndraft.models.config import Json
from trtllm_dyndraft.models.decoder import EMBEDDING_LAYER_ID
from trtllm_dyndraft.models.dflash_config import find_dflash_kind

EAGLE3_KEYS = {"draft_vocab_size", "eagle_config", "speculators_model_type"}
LAYER_IDS_KEY = "eagle_aux_hidden_state_layer_ids"


def flatten_eagle3_config(raw: Json, name: str) -> Json:
    """Merge the nested objects into the top level. The layer ids stay under their original keys."""
    if block_kind := find_dflash_kind(raw):
        raise ValueError(
            f"{name} is not an EAGLE-3 head, but a {block_kind!r} head. Use decoding_type DFlash "
            "or DSpark."
        )
    for key in ("eagle_config", "transformer_layer_config"):
        if not isinstance(raw.get(key) or {}, dict):
            raise ValueError(f"{name}/config.json: {key}={raw[key]!r} must be an object")
    # A null sliding_window overrides the default of the model type.
    settings = {key: raw[key] for key in raw if raw[key] is not None or key == "sliding_window"}
    kind = settings.get("speculators_model_type")
    if kind is None:
        items = (settings.get("eagle_config") or {}).items()
        nested = {key: value for key, value in items if value is not None and key != LAYER_IDS_KEY}
        return {"model_type": "llama"} | settings | nested
    if kind != "eagle3":
        raise ValueError(f"{name} has speculators_model_type {kind!r}, and is not an EAGLE-3 head")
    return settings | {"model_type": "llama"} | (settings.get("transformer_layer_config") or {})


def get_default_aux_layer_ids(num_layers: int) -> list[int]:
    """Return TensorRT-LLM's default layers, or below 8 layers the first, middle and last."""
    if num_layers < 8:
        return [0, num_layers // 2, num_layers - 1]
    return [1, num_layers // 2 - 1, num_layers - 4]


def resolve_aux_layer_ids(
    settings: Json, num_layers: int, layers_to_capture: Sequence[int] | None
) -> tuple[int, ...]:
    """Return the target layers whose outputs the head reads, numbered as in `Decoder.forward`."""
    key, layer_ids, are_inputs = _select_layer_ids(settings, num_layers, layers_to_capture)
    # -1 is the final normed state, and the input of layer `num_layers` is the last output.
    valid_ids = range(num_layers + 1) if are_inputs else range(-1, num_layers)
    if not all(layer_id in valid_ids for layer_id in layer_ids):
        raise ValueError(
            f"The head reads the {'inputs' if are_inputs else 'outputs'} of layers {layer_ids} "
            f"({key}), but the target has layers 0 to {num_layers - 1}. Use a head trained for "
            "this target, or set eagle3_layers_to_capture."
        )
    if are_inputs:
        return tuple(sorted(EMBEDDING_LAYER_ID + layer_id for layer_id in layer_ids))
    return tuple(sorted(num_layers if layer_id == -1 else layer_id for layer_id in layer_ids))


def _select_layer_ids(
    settings: Json, num_layers: int, layers_to_capture: Sequence[int] | None
) -> tuple[str, list[int], bool]:
    """Return the setting that applies, its layer ids, and whether they denote layer inputs."""
    if layers_to_capture:
        return "eagle3_layers_to_capture", sorted(layers_to_capture), False
    if not settings.get("use_aux_hidden_state", True):
        return "use_aux_hidden_state", [-1], False
    default_ids = get_default_aux_layer_ids(num_layers)
    nested_ids = (settings.get("eagle_config") or {}).get(LAYER_IDS_KEY)
    layer_ids = nested_ids or settings.get(LAYER_IDS_KEY)
    if not layer_ids:
        return "the default", default_ids, False
    if not isinstance(layer_ids, list) or any(type(layer_id) is not int for layer_id in layer_ids):
        raise ValueError(
            f"The head's config.json sets {LAYER_IDS_KEY}={layer_ids!r}: "
            "expected a list of integers"
        )
    if not nested_ids:  # vLLM's and speculators' key
        return LAYER_IDS_KEY, layer_ids, True
    # SpecForge stores outputs. Some trainers store inputs under the same key, which is detectable
    # when the ids are the default layers plus one, or when the last id is not a valid output.
    are_inputs = max(layer_ids) == num_layers or layer_ids == [i + 1 for i in default_ids]
    return f"eagle_config.{LAYER_IDS_KEY}", layer_ids, are_inputs
