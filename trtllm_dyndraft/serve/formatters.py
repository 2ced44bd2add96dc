"""Formats a request's output as OpenAI's JSON: one body, or server-sent events."""

from __future__ import annotations

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from trtllm_dyndraft.serve.errors import ApiError
from trtllm_dyndraft.serve.logprobs import (
    TokenDecoder,
    format_chat_logprobs,
    format_completion_logprobs,
    format_prompt_logprobs,
)
from trtllm_dyndraft.serve.output_collector import ChoiceDelta, OutputCollector
from trtllm_dyndraft.serve.output_parser import (
    OutputParser,
    OutputSyntax,
    Segment,
    generate_call_id,
)
from trtllm_dyndraft.serve.protocol import StreamOptions

DONE_EVENT = "data: [DONE]\n\n"

# ASCII only: some clients would take a raw U+2028 in the text for the end of a line.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def format_event(body: dict[str, Any]) -> str:
    return f"data: {to_json(body)}\n\n"


@dataclass
class ResponseFormatter(ABC):
    """Uses plain dicts and strings: `format_events` runs tens of thousands of times a second."""

    id_prefix: ClassVar[str]
    body_object: ClassVar[str]
    chunk_object: ClassVar[str]

    collector: OutputCollector
    model_name: str
    token_decoder: TokenDecoder
    num_logprobs: int | None = None
    with_token_ids: bool = False
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    _started_indices: set[int] = field(default_factory=set, init=False)
    """The choices that have had their first chunk."""

    def __post_init__(self) -> None:
        self._envelope = {
            "id": self.id_prefix + uuid.uuid4().hex,
            "object": self.chunk_object if self.collector.is_streamed else self.body_object,
            "created": int(time.time()),
            "model": self.model_name,
        }
        self._body_start = f'{to_json(self._envelope)[:-1]},"choices":['
        self._chunk_start = f"data: {self._body_start}"

    def format_body(self, deltas: list[ChoiceDelta]) -> str:
        # One encoder call per choice: each call holds the GIL, which the event loop needs.
        deltas = sorted(deltas, key=lambda delta: delta.index)
        choices = ",".join(to_json(self._format_choice(delta)) for delta in deltas)
        return f'{self._body_start}{choices}],"usage":{to_json(self._get_usage())}}}'

    def format_events(self, deltas: list[ChoiceDelta]) -> str:
        """Return one chunk for each delta and, after the last of them, the end of the stream."""
        chunk_end = "]}\n\n"
        if self.stream_options.continuous_usage_stats:
            chunk_end = f'],"usage":{to_json(self._get_usage())}}}\n\n'
        text = ""
        for delta in deltas:
            text += self._chunk_start + to_json(self._format_choice(delta)) + chunk_end
        if not self.collector.is_drained:
            return text
        if self.stream_options.include_usage:
            text += format_event(self._envelope | {"choices": [], "usage": self._get_usage()})
        return text + DONE_EVENT

    def format_error(self, error: ApiError) -> str:
        """Return the end of a stream that has failed."""
        return format_event(error.to_dict()) + DONE_EVENT

    def _get_usage(self) -> dict[str, Any]:
        prompt, output = self.collector.num_prompt_tokens, self.collector.num_output_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": self.collector.num_cached_tokens},
        }

    def _format_choice(self, delta: ChoiceDelta) -> dict[str, Any]:
        if is_first := delta.index not in self._started_indices:
            self._started_indices.add(delta.index)
        choice = self._format_content(delta, is_first)
        choice["finish_reason"] = delta.finish_reason
        choice["avg_decoded_tokens_per_iter"] = delta.avg_decoded_tokens_per_iter
        if delta.finish_reason:
            choice["stop_reason"] = delta.stop_reason
        if self.with_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    @abstractmethod
    def _format_content(self, delta: ChoiceDelta, is_first: bool) -> dict[str, Any]:
        """Return the index, the text and the logprobs, in this endpoint's layout."""


@dataclass
class CompletionFormatter(ResponseFormatter):
    """The response of /v1/completions."""

    id_prefix = "cmpl-"
    body_object = chunk_object = "text_completion"

    echoes: Sequence[tuple[str, list[int]]] = ()
    """The text and the token ids of each prompt, if they precede its choices."""
    _text_offsets: dict[int, int] = field(default_factory=dict, init=False)

    def _format_content(self, delta: ChoiceDelta, is_first: bool) -> dict[str, Any]:
        index, text, logprobs = delta.index, "".join(delta.texts), None
        prompt_logprobs = None
        if is_first and self.echoes:
            prompt_index = index * len(self.echoes) // self.collector.num_choices
            prompt_text, prompt_ids = self.echoes[prompt_index]
            text, self._text_offsets[index] = prompt_text + text, len(prompt_text)
            if self.num_logprobs is not None:
                rows = self.collector.prompt_logprobs[prompt_index]
                prompt_logprobs = format_prompt_logprobs(
                    self.token_decoder, prompt_ids, rows, len(prompt_text)
                )
        if self.num_logprobs is not None:
            logprobs, self._text_offsets[index] = format_completion_logprobs(
                self.token_decoder,
                delta.token_ids,
                delta.logprobs,
                self._text_offsets.get(index, 0),
            )
            if prompt_logprobs:
                logprobs = {key: prompt_logprobs[key] + logprobs[key] for key in logprobs}
        return {"index": index, "text": text, "logprobs": logprobs}


@dataclass
class ChatFormatter(ResponseFormatter):
    """The response of /v1/chat/completions."""

    id_prefix = "chatcmpl-"
    body_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    syntax: OutputSyntax | None = None
    """None if all the output is content."""
    _parsers: dict[int, OutputParser] = field(default_factory=dict, init=False)
    _num_calls: Counter[int] = field(default_factory=Counter, init=False)

    def _format_content(self, delta: ChoiceDelta, is_first: bool) -> dict[str, Any]:
        logprobs = None
        message = self._format_segments(delta) if self.syntax else {"content": "".join(delta.texts)}
        if is_first:
            message["role"] = "assistant"
        if self.num_logprobs is not None:
            logprobs = format_chat_logprobs(
                self.token_decoder, delta.token_ids, delta.logprobs, self.num_logprobs
            )
        key = "delta" if self.collector.is_streamed else "message"
        return {"index": delta.index, key: message, "logprobs": logprobs}

    def _parse_delta(self, delta: ChoiceDelta) -> list[Segment]:
        if delta.index not in self._parsers:
            self._parsers[delta.index] = OutputParser(self.syntax or OutputSyntax())
        text = "".join(delta.texts)
        ends_with_eos = delta.finish_reason == "stop" and delta.stop_reason is None
        if ends_with_eos and self.syntax and self.syntax.strips_eos_token:
            text = text.removesuffix(self.token_decoder.decode_tokens(delta.token_ids[-1:]))
        return self._parsers[delta.index].parse_chunk(text, delta.finish_reason)

    def _format_segments(self, delta: ChoiceDelta) -> dict[str, Any]:
        """Return the fields of the message, and update `delta.finish_reason` after a call."""
        texts: dict[str, list[str]] = {"reasoning": [], "content": []}
        calls: dict[int, dict[str, Any]] = {}
        for segment in self._parse_delta(delta):
            if segment.kind != "call":
                texts[segment.kind].append(segment.text)
                continue
            self._num_calls[delta.index] += segment.name is not None
            index = self._num_calls[delta.index] - 1
            call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
            if segment.name:
                call |= {"id": generate_call_id(), "type": "function"}
                call["function"]["name"] = segment.name
            call["function"]["arguments"] += segment.text
        message: dict[str, Any] = {"content": "".join(texts["content"])}
        if reasoning := "".join(texts["reasoning"]):
            message["reasoning_content"] = reasoning
        if calls:
            message |= {"content": message["content"] or None, "tool_calls": [*calls.values()]}
        if delta.finish_reason == "stop" and self._num_calls[delta.index]:
            delta.finish_reason = "tool_calls"
        return message
