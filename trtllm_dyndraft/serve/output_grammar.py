"""Builds the llguidance grammar for a chat response with tool calls or reasoning."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from trtllm_dyndraft.config.response_format import JsonSchema, fix_whitespace
from trtllm_dyndraft.serve.output_formats import THINK_END, THINK_START, ToolFormat, split_markup
from trtllm_dyndraft.serve.output_parser import OutputSyntax
from trtllm_dyndraft.serve.tool_protocol import FunctionDefinition

_NO_PARAMETERS: JsonSchema = {"properties": {}, "additionalProperties": False}
_TERMINALS = [r"TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,4}/"]


def build_output_grammar(
    syntax: OutputSyntax,
    added_token_ids: Mapping[str, int],
    functions: Sequence[FunctionDefinition],
    is_call_required: bool,
    answer_schema: JsonSchema | None,
) -> str:
    """Return a Lark grammar: reasoning, then calls of `functions` or an answer.

    The answer is JSON if there is an `answer_schema`, and any text otherwise.
    """
    builder = _GrammarBuilder(added_token_ids)
    responses = [] if answer_schema is None else [builder.add_json_rule("answer", answer_schema)]
    if tool_format := syntax.tool_format:
        builder.add_call_rules(tool_format, functions, syntax.allows_parallel_calls)
        calls = f"{builder.format_markup(tool_format.start_tag)} calls"
        if is_call_required:
            responses = [calls]
        elif responses:
            responses.append(calls)
        elif tool_format.start_tag:
            responses = ["TEXT", f"{builder.add_text_until(tool_format.start_tag)} calls"]
        else:
            reserved_chars = "{<" if syntax.has_reasoning else "{"
            responses = [rf"/\s*[^{reserved_chars}\s](?s:.*)/", calls]
    reasoning = ""
    if syntax.has_reasoning:
        reasoning = f"{builder.add_text_until(THINK_END)} SPACE?"
        if not syntax.starts_in_reasoning:
            reasoning = f"({builder.format_markup(THINK_START)} {reasoning})?"
    return "\n".join([f"start: {reasoning} ({' | '.join(responses)})", *builder.rules, *_TERMINALS])


class _GrammarBuilder:
    """Request text enters the rules only as JSON, which Lark reads as a literal or a schema."""

    def __init__(self, added_token_ids: Mapping[str, int]) -> None:
        self.rules: list[str] = []
        self._added_token_ids = added_token_ids

    def format_markup(self, markup: str) -> str:
        """Return a sequence that matches `markup`. Text does not match a tag that is one token."""
        return " ".join(
            f"<[{self._added_token_ids[part]}]>"
            if len(part) > 1 and part in self._added_token_ids
            else json.dumps(part)
            for part in split_markup(markup)
        )

    def add_text_until(self, tag: str) -> str:
        """Return a sequence that matches any text, up to and including the first `tag`."""
        if tag in self._added_token_ids:
            return f"TEXT? {self.format_markup(tag)}"
        name = f"text_{len(self.rules)}"
        self.rules.append(f"{name}[lazy]: TEXT {json.dumps(tag)}")
        return name

    def add_json_rule(self, name: str, schema: JsonSchema) -> str:
        self.rules.append(f"{name}: %json {json.dumps(schema)}")
        return name

    def add_call_rules(
        self, tool_format: ToolFormat, functions: Sequence[FunctionDefinition], is_parallel: bool
    ) -> None:
        """Add `calls`, which matches the text after the format's start tag."""
        alternatives = []
        for index, function in enumerate(functions):
            schema = (function.parameters or _NO_PARAMETERS) | {"type": "object"}
            header = f'{{"name": "{function.name}", "{tool_format.arguments_key}": '
            arguments = self.add_json_rule(f"arguments_{index}", fix_whitespace(schema))
            alternatives.append(f'{self.format_markup(header)} {arguments} "}}"')
        start = self.format_markup(tool_format.start.removeprefix(tool_format.start_tag))
        more_calls = f"({self.format_markup(tool_format.separator)} call)*" if is_parallel else ""
        self.rules.append(f"call: {' | '.join(alternatives)}")
        self.rules.append(f"calls: {start} call {more_calls} {self.format_markup(tool_format.end)}")
