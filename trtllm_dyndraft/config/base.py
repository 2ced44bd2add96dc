"""The base config class: it rejects unknown keys, and keeps TensorRT-LLM's other keys."""

from __future__ import annotations

import copy
import difflib
import functools
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import PydanticUseDefault

from trtllm_dyndraft.config.upstream_fields import FieldTable

_MIN_SIMILARITY = 0.75  # one transposition in a name of four letters


def format_validation_error(error: ValidationError) -> str:
    """Return one line with the first three invalid fields and their errors."""
    problems = (
        ": ".join(filter(None, [".".join(map(str, problem["loc"])), problem["msg"]]))
        for problem in error.errors()[:3]
    )
    return "; ".join(problems).replace("Value error, ", "")


def format_suggestion(name: str, supported_names: Iterable[str]) -> str:
    """Return "; did you mean 'x'?" to append to an error, or "" if no supported name is close."""
    matches = difflib.get_close_matches(name.lower(), supported_names, 1, _MIN_SIMILARITY)
    return f"; did you mean {matches[0]!r}?" if matches else ""


def format_unsupported(setting: str, alternative: str | None = None) -> str:
    remedy = f"use {alternative} instead" if alternative else "remove it"
    return f"{setting} is not supported by the embedded engine: {remedy}, or use engine='trtllm'"


def validate_upstream_values(
    table: FieldTable, values: Mapping[str, Any], prefix: str = ""
) -> list[str]:
    """Return the ignored keys that are set. Raise for a value that is unsupported."""
    ignored_keys = []
    for key, value in values.items():
        if (field := table.get(key)) is None:
            continue
        if field.status == "ignored" and value is not None:
            ignored_keys.append(prefix + key)
        elif field.status == "unsupported":
            neutral_values = field.neutral_values
            if field.neutral_if_equal_to:
                neutral_values += (values[field.neutral_if_equal_to],)
            # An array or a tensor would compare element by element.
            is_comparable = isinstance(value, int | float | str | list | dict | None)
            if not is_comparable or value not in neutral_values:
                setting = f"{prefix}{key}={reprlib.repr(value)}"
                raise ValueError(format_unsupported(setting, field.alternative))
    return ignored_keys


def get_upstream_attribute(table: FieldTable, owner: str, name: str) -> Any:
    """Implement `__getattr__` for the attributes that only TensorRT-LLM's class `owner` has."""
    if (field := table.get(name)) is None or field.status != "unsupported":
        raise AttributeError(f"{owner!r} object has no attribute {name!r}")
    if not field.neutral_values:
        raise AttributeError(format_unsupported(f"{owner}.{name}", field.alternative))
    return copy.copy(field.neutral_values[0])


def _replace_none_with_default(value: Any) -> Any:
    if value is None:
        raise PydanticUseDefault
    return value


DEFAULT_IF_NONE = BeforeValidator(_replace_none_with_default)


class ConfigBase(BaseModel):
    """Settings under TensorRT-LLM's names.

    Fields are what the embedded engine implements. The other keys of `upstream_fields` are kept
    as extras, so that they pass through to TensorRT-LLM.
    """

    model_config = ConfigDict(extra="allow", populate_by_name=True, protected_namespaces=())

    upstream_fields: ClassVar[FieldTable] = {}

    @classmethod
    def get_known_keys(cls) -> list[str]:
        extras = [key for key, field in cls.upstream_fields.items() if field.status != "supported"]
        return [*cls.model_fields, *extras]

    @classmethod
    def reject_boolean_numbers(cls, values: Mapping[str, Any], prefix: str = "") -> None:
        """Raise for a boolean in place of a number, at any depth. YAML reads `yes` as one."""
        numeric_keys, sections = _classify_keys(cls)
        for key, value in values.items():
            if key in numeric_keys and _contains_boolean(value):
                raise ValueError(
                    f"{prefix}{key}={reprlib.repr(value)}: expected a number, not a boolean"
                )
            if isinstance(value, Mapping):
                for section in sections.get(key, ()):
                    section.reject_boolean_numbers(value, f"{prefix}{key}.")

    @model_validator(mode="before")
    @classmethod
    def _validate_numbers(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            cls.reject_boolean_numbers(values)
        return values

    @model_validator(mode="after")
    def _reject_unknown_keys(self) -> Self:
        for key in self.model_extra or ():
            if key not in self.get_known_keys():
                suggestion = format_suggestion(key, type(self).model_fields)
                raise ValueError(f"unknown key {key!r}{suggestion}")
        return self

    def get_ignored_keys(self, prefix: str = "") -> Iterator[str]:
        """Yield the ignored keys that are set. Raise for a value that is unsupported."""
        yield from validate_upstream_values(self.upstream_fields, dict(self), prefix)
        for key, value in self:
            if isinstance(value, ConfigBase):
                yield from value.get_ignored_keys(f"{prefix}{key}.")


@functools.cache
def _classify_keys(
    config_class: type[ConfigBase],
) -> tuple[set[str], dict[str, list[type[ConfigBase]]]]:
    """Return the keys that hold numbers, and the config classes that each nested key may hold."""
    key_types = {
        key: [type(value) for value in field.neutral_values]
        for key, field in config_class.upstream_fields.items()
    }
    key_types |= {
        key: _list_types(field.annotation) for key, field in config_class.model_fields.items()
    }
    numeric_keys = {key for key, types in key_types.items() if int in types or float in types}
    sections = {
        key: [cls for cls in types if issubclass(cls, ConfigBase)]
        for key, types in key_types.items()
    }
    return numeric_keys, sections


def _list_types(annotation: Any) -> list[type]:
    if arguments := get_args(annotation):
        return [cls for argument in arguments for cls in _list_types(argument)]
    return [annotation] if isinstance(annotation, type) else []


def _contains_boolean(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    items = value if isinstance(value, list | tuple | set | frozenset) else [value]
    return bool in map(type, items)
