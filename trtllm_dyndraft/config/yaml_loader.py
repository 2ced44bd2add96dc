"""Reads trtllm-serve's YAML: a mapping of LLM arguments."""

from __future__ import annotations

import re
import reprlib
from pathlib import Path
from typing import Any

import yaml
from yaml import MarkedYAMLError

from trtllm_dyndraft.config.engine import EngineConfig

MAX_YAML_SIZE = 2**20
"""The limit on a file's bytes, and on its characters with every alias expanded."""
MAX_YAML_DEPTH = 32

_NON_DECIMAL_NUMBER = re.compile(r"[-+]?(0[0-7_]+|[\d_]+(:[\d.]+)+)")
"""YAML 1.1 reads `010` as octal 8, and the `4:2` of `{4:2}` as base-60 242."""


class _StrictLoader(yaml.SafeLoader):
    """Rejects repeated keys, ambiguous numbers, and documents that expand too deep or too large."""

    def __init__(self, source: str | bytes) -> None:
        super().__init__(source)
        self._depth = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # expanded size and height

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark = self.peek_event().start_mark  # type: ignore[no-untyped-call]
        self._depth += 1
        self._validate_extent(0, self._depth, mark)
        is_alias = self.check_event(yaml.AliasEvent)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            self._extents[node] = self._measure_node(node)
            self._validate_extent(*self._extents[node], mark)
            if isinstance(node, yaml.MappingNode):
                _reject_repeated_keys(node)
        elif node not in self._extents:
            raise MarkedYAMLError(
                problem="an alias refers to a value that contains it", problem_mark=mark
            )
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag.endswith((":int", ":float")) and _NON_DECIMAL_NUMBER.fullmatch(str(node.value)):
            remedy = "add a space after the colon" if ":" in node.value else "remove the leading 0"
            raise MarkedYAMLError(
                problem=f"{reprlib.repr(node.value)} is not a decimal number: {remedy}",
                problem_mark=node.start_mark,
            )
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):  # from PyYAML's scalar conversions
            problem = f"{reprlib.repr(node.value)} is not a valid {node.tag.rpartition(':')[2]}"
            raise MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def _measure_node(self, node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return len(node.value) + 1, 1
        is_mapping = isinstance(node, yaml.MappingNode)
        children = [child for pair in node.value for child in pair] if is_mapping else node.value
        extents = [self._extents[child] for child in children]
        return 1 + sum(size for size, _ in extents), 1 + max((h for _, h in extents), default=0)

    def _validate_extent(self, size: int, depth: int, mark: yaml.Mark) -> None:
        if depth > MAX_YAML_DEPTH:
            raise MarkedYAMLError(
                problem=f"values are nested more than {MAX_YAML_DEPTH} levels deep",
                problem_mark=mark,
            )
        if size > MAX_YAML_SIZE:
            raise MarkedYAMLError(
                problem=f"aliases expand to more than {MAX_YAML_SIZE} characters", problem_mark=mark
            )


def _reject_repeated_keys(node: yaml.MappingNode) -> None:
    seen_keys = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen_keys:
                raise MarkedYAMLError(
                    problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark
                )
            seen_keys.add(key.value)


def parse_yaml(source: str | bytes, name: str) -> Any:
    """Parse the file content or the value that errors call `name`. An error is one line."""
    try:
        return yaml.load(source, _StrictLoader)
    except yaml.YAMLError as error:
        cause = str(error).partition("\n")[0]
        if isinstance(error, MarkedYAMLError) and (mark := error.problem_mark):
            problem = ", ".join(filter(None, [error.context, error.problem]))
            cause = f"line {mark.line + 1}, column {mark.column + 1}: {problem}"
        raise ValueError(f"{name} is not valid YAML: {cause}") from None


def load_config(path: Path | None) -> dict[str, Any]:
    """Read a YAML (or JSON) file of LLM arguments."""
    if path is None:
        return {}
    with path.open("rb") as file:
        content = file.read(MAX_YAML_SIZE + 1)
    if len(content) > MAX_YAML_SIZE:
        raise ValueError(f"{path} is larger than {MAX_YAML_SIZE} bytes, the limit for a config")
    config = parse_yaml(content, str(path))
    if config is None:
        return {}
    if not isinstance(config, dict) or not all(isinstance(key, str) for key in config):
        raise ValueError(f"{path} must be a mapping of LLM arguments, such as `max_batch_size: 64`")
    try:
        EngineConfig.reject_boolean_numbers(config)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return config
