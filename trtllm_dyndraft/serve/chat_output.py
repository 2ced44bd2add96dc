"""Decides how a chat request's output is constrained and parsed."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from trtllm_dyndraft.config.sampling import GuidedDecodingParams, SamplingParams
from trtllm_dyndraft.serve.errors import ApiError
from trtllm_dyndraft.serve.output_formats import (
    DEFAULT_TOOL_FORMAT,
    REASONING_PARSERS,
    THINK_END,
    THINK_START,
    TOOL_FORMATS,
    ToolFormat,
)
from trtllm_dyndraft.serve.output_grammar import build_output_grammar
from trtllm_dyndraft.serve.output_parser import OutputSyntax
from trtllm_dyndraft.serve.protocol import ChatRequest

_PROMPT_SUFFIX_TOKENS = 16  # Enough for a reasoning tag and the whitespace after it.


class ChatOutputPlanner:
    def __init__(self, tokenizer: Any, reasoning_parser: str | None) -> None:
        self._tokenizer = tokenizer
        self._reasoning_parser = reasoning_parser
        added_tokens = {} if tokenizer is None else tokenizer.added_tokens_decoder
        self._added_token_ids = {token.content: index for index, token in added_tokens.items()}
        self._special_tokens = {token.content for token in added_tokens.values() if token.special}

    def plan_output(
        self,
        request: ChatRequest,
        params: SamplingParams,
        prompt: list[int],
        tool_format: ToolFormat | None,
    ) -> tuple[OutputSyntax | None, SamplingParams]:
        """Return the syntax to parse, or None for plain content, and the updated `params`."""
        functions, schema = request.get_functions(), request.response_format.get_json_schema()
        if params.guided_decoding and schema is None:  # A regex or an EBNF covers all the output.
            if functions:
                kind = request.response_format.type
                message = f"response_format of type {kind!r} cannot be combined with tools"
                raise ApiError(message, "response_format")
            return None, params
        syntax = self._get_reasoning_syntax(request, prompt)
        if not (functions or syntax.has_reasoning):
            return None, params

        is_call_required = request.tool_choice.mode == "required"
        if functions:
            if tool_format is None and not is_call_required:
                raise ApiError(
                    'tool_choice="auto" needs a parser for the tool calls of this chat template: '
                    f"start the server with --tool_parser ({', '.join(TOOL_FORMATS)}), "
                    'or use "required"',
                    "tool_choice",
                )
            syntax = replace(
                syntax,
                tool_format=tool_format or DEFAULT_TOOL_FORMAT,
                function_names={function.name for function in functions},
                allows_parallel_calls=(
                    request.parallel_tool_calls and not request.tool_choice.is_named
                ),
            )
        updates: dict[str, Any] = {}
        if is_call_required or schema is not None or any(entry.strict for entry in functions):
            grammar = build_output_grammar(
                syntax, self._added_token_ids, functions, is_call_required, schema
            )
            updates["guided_decoding"] = GuidedDecodingParams(grammar=grammar)
        if params.skip_special_tokens and not self._special_tokens.isdisjoint(syntax.tags):
            updates["skip_special_tokens"] = False
            syntax = replace(syntax, strips_eos_token=True)
        return syntax, params.model_copy(update=updates)

    def _get_reasoning_syntax(self, request: ChatRequest, prompt: list[int]) -> OutputSyntax:
        """A template may open the reasoning itself, or close it to disable thinking."""
        if self._reasoning_parser is None or self._tokenizer is None:
            return OutputSyntax()
        if request.continue_final_message and (text := request.messages[-1].content):
            is_open = text.rfind(THINK_START) > text.rfind(THINK_END)
            return OutputSyntax(has_reasoning=is_open, starts_in_reasoning=is_open)
        # The engine rejects an id outside the vocabulary, and `decode` raises for a negative one.
        suffix_ids = [token for token in prompt[-_PROMPT_SUFFIX_TOKENS:] if 0 <= token < 2**32]
        suffix = self._tokenizer.backend_tokenizer.decode(suffix_ids, False).rstrip()
        if suffix.endswith(THINK_END):
            return OutputSyntax()
        is_open = suffix.endswith(THINK_START) or REASONING_PARSERS[self._reasoning_parser]
        return OutputSyntax(has_reasoning=True, starts_in_reasoning=is_open)
