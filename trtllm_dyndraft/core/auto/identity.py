"""A profile's identity: the settings that its step times depend on, and how two are compared.

A key with a dot, such as `model.hidden_size`, is optional, because a config.json may be unavailable
and a stored profile may lack the key. It is compared if both identities have it. Any other key
must be in the profile with the expected value, unless `_SUPERSEDING_KEYS` replaces it.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trtllm_dyndraft.core.model_config import SHAPE_KEYS, read_model_config, resolve_model_shape

type Identity = Mapping[str, str]

# Names are compared only where shapes are unknown, so a renamed checkpoint keeps its profile.
_SUPERSEDING_KEYS = {
    "model": "model.hidden_size",
    "drafter": "drafter.hidden_size",
    "dtype": "model.dtype",
}
_DRAFTER_SHAPE_KEYS = (*SHAPE_KEYS, "draft_vocab_size", "num_nextn_predict_layers")
_DECODING_TYPE_ALIASES = {"Eagle": "Eagle3", "DraftTarget": "Draft_Target"}
_MAX_REPORTED_DIFFERENCES = 4


def build_model_identity(
    model: str | Path,
    speculative_config: Any,
    revision: str | None = None,
    *,
    dtype: str | None = None,
    quantization: str | None = None,
    local_files_only: bool = False,
) -> dict[str, str]:
    """Return the names and shapes of a target and its drafter. No weights are read.

    `speculative_config` is ours or TensorRT-LLM's, or None to identify the target alone.
    `dtype="auto"` stands for the checkpoint's dtype. `local_files_only` prevents hub requests.
    `quantization` is the format that an unquantised target is converted to while it loads.
    """
    target_config = _read_config(str(model), revision, local_files_only)
    if quantization and not target_config.get("quantization"):
        target_config["quantization"] = f"{quantization} at load time"
    identity = {"model": Path(model).name, **_format_shape("model", target_config, SHAPE_KEYS)}
    if dtype == "auto":
        dtype = target_config.get("dtype") or target_config.get("torch_dtype")
    if dtype:
        identity["model.dtype"] = str(dtype)
    if speculative_config is None:
        return identity
    decoding_type, source = speculative_config.decoding_type, speculative_config.speculative_model
    drafter_config = target_config if decoding_type == "MTP" else {}
    if source:
        drafter_config = _read_config(str(source), None, local_files_only)
    return identity | {
        "drafter": f"{decoding_type} {Path(source or '').name}".strip(),
        "drafter.decoding_type": _DECODING_TYPE_ALIASES.get(decoding_type, decoding_type),
        **_format_shape("drafter", drafter_config, _DRAFTER_SHAPE_KEYS),
    }


def find_differences(measured: Identity, expected: Identity) -> list[str]:
    """Return the keys of `expected` that rule out a profile whose identity is `measured`."""
    shared_keys = measured.keys() & expected.keys()
    return [
        key
        for key, value in expected.items()
        if measured.get(key) != value
        and (key in shared_keys or "." not in key)
        and _SUPERSEDING_KEYS.get(key) not in shared_keys
    ]


def validate_identity(path: str | Path, measured: Identity, expected: Identity) -> None:
    """Raise ValueError, naming the differences, if the profile at `path` does not apply."""
    if keys := find_differences(measured, expected):
        differences = "; ".join(
            f"{key} {measured.get(key)!r}, not {expected[key]!r}"
            for key in keys[:_MAX_REPORTED_DIFFERENCES]
        )
        raise ValueError(f"{path} was measured with {differences}: measure a new profile")


def validate_checkpoints(
    path: str | Path,
    measured: Identity,
    model: str,
    speculative_config: Any,
    revision: str | None = None,
    dtype: str | None = None,
    quantization: str | None = None,
) -> None:
    """Like `validate_identity`, for a caller that predicts for any device and engine.

    Such a caller cannot resolve `dtype="auto"`. Without shapes, only the target's name is compared.
    """
    expected = {"model": Path(model).name} if "model" in measured else {}
    if _SUPERSEDING_KEYS["model"] in measured:
        dtype = None if dtype == "auto" else dtype
        expected = build_model_identity(
            model, speculative_config, revision, dtype=dtype, quantization=quantization
        )
        expected.pop("drafter", None)
    validate_identity(path, measured, expected)


def _format_shape(prefix: str, config: dict[str, Any], keys: tuple[str, ...]) -> dict[str, str]:
    """Return the identity entries for `keys`, or {} if `config` describes no decoder."""
    shape = resolve_model_shape(config)
    return {f"{prefix}.{k}": str(shape.get(k) or "none") for k in (*keys, "quantization") if shape}


def _read_config(source: str, revision: str | None, local_files_only: bool) -> dict[str, Any]:
    """Return a checkpoint's decoder config, or {} if it is unreadable: loading it reports why."""
    with suppress(OSError, ValueError, TypeError, AttributeError, RecursionError):
        return read_model_config(source, revision, local_files_only)
    return {}
