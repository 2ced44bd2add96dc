"""Formats a chat's output in the layout of /v1/responses."""

from __future__ import annotations

import itertools
import uuid
from dataclasses import dataclass, field
from typing import Any

from trtllm_dyndraft.serve.errors import ApiError
from trtllm_dyndraft.serve.formatters import ChatFormatter, format_event, to_json
from trtllm_dyndraft.serve.output_collector import ChoiceDelta
from trtllm_dyndraft.serve.output_formats import THINK_END
from trtllm_dyndraft.serve.output_parser import Segment, SegmentKind, generate_call_id

type Fields = dict[str, Any]

_TEXT_TYPES = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "call": "function_call_arguments",
}


@dataclass
class _OutputItem:
    """The reasoning, a message or a function call."""

    kind: SegmentKind
    name: str | None
    texts: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: f"item_{uuid.uuid4().hex}")
    call_id: str = field(default_factory=generate_call_id)

    def format_part(self) -> Fields:
        part: Fields = {"type": _TEXT_TYPES[self.kind], "text": "".join(self.texts)}
        return part | {"annotations": []} if self.kind == "content" else part

    def format_item(self, status: str) -> Fields:
        item = {"id": self.id, "status": status}
        if self.kind == "call":
            call = {"call_id": self.call_id, "name": self.name, "arguments": "".join(self.texts)}
            return item | {"type": "function_call"} | call
        content = [self.format_part()] if self.texts else []
        if self.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}


@dataclass
class ResponsesFormatter(ChatFormatter):
    """A body is the response that the stream's last event holds."""

    id_prefix = "resp_"

    echoed_fields: Fields = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._output: list[Fields] = []
        self._open_item: _OutputItem | None = None
        self._events: list[Fields] = []
        self._sequence_numbers = itertools.count()
        self._status = "in_progress"
        self._token_ids: list[int] = []
        for name in ("created", "in_progress"):
            self._add_event(name, response=self._format_response())

    def format_body(self, deltas: list[ChoiceDelta]) -> str:
        self._process_deltas(deltas)
        return to_json(self._format_response())

    def format_events(self, deltas: list[ChoiceDelta]) -> str:
        self._process_deltas(deltas)
        return self._take_events()

    def format_error(self, error: ApiError) -> str:
        self._status = "failed"
        details = {"error": {"code": "server_error", "message": error.message}}
        self._add_event("failed", response=self._format_response() | details)
        return self._take_events()

    def _process_deltas(self, deltas: list[ChoiceDelta]) -> None:
        for delta in deltas:
            self._token_ids += delta.token_ids
            for segment in self._parse_delta(delta):
                self._add_segment(segment)
            if delta.finish_reason:
                self._status = "completed" if delta.finish_reason == "stop" else "incomplete"
                self._close_item(self._status)
                self._add_event(self._status, response=self._format_response())

    def _add_segment(self, segment: Segment) -> None:
        item = self._open_item
        if item is None or item.kind != segment.kind or segment.name:
            self._close_item("completed")
            item = self._open_item = _OutputItem(segment.kind, segment.name)
            fields = {"output_index": len(self._output), "item": item.format_item("in_progress")}
            self._add_event("output_item.added", **fields)
            if item.kind != "call":
                self._add_item_event(item, "content_part.added", part=item.format_part())
        item.texts.append(segment.text)
        self._add_item_event(item, f"{_TEXT_TYPES[item.kind]}.delta", delta=segment.text)

    def _close_item(self, status: str) -> None:
        if (item := self._open_item) is None:
            return
        name, text = f"{_TEXT_TYPES[item.kind]}.done", "".join(item.texts)
        if item.kind == "call":
            self._add_item_event(item, name, name=item.name, arguments=text)
        else:
            self._add_item_event(item, name, text=text)
            self._add_item_event(item, "content_part.done", part=item.format_part())
        fields = item.format_item(status)
        self._add_event("output_item.done", output_index=len(self._output), item=fields)
        self._output.append(fields)
        self._open_item = None

    def _add_item_event(self, item: _OutputItem, event_name: str, /, **fields: Any) -> None:
        if item.kind != "call":
            fields["content_index"] = 0
        if event_name.startswith("output_text"):
            fields["logprobs"] = []
        self._add_event(event_name, item_id=item.id, output_index=len(self._output), **fields)

    def _add_event(self, name: str, /, **fields: Any) -> None:
        header = {"type": f"response.{name}", "sequence_number": next(self._sequence_numbers)}
        self._events.append(header | fields)

    def _take_events(self) -> str:
        events, self._events = self._events, []
        return "".join(f"event: {event['type']}\n{format_event(event)}" for event in events)

    def _format_response(self) -> Fields:
        is_incomplete = self._status == "incomplete"
        return self.echoed_fields | {
            "id": self._envelope["id"],
            "object": "response",
            "created_at": self._envelope["created"],
            "model": self.model_name,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_incomplete else None,
            "output": list(self._output),
            "store": False,
            "usage": None if self._status == "in_progress" else self._get_usage(),
        }

    def _get_usage(self) -> Fields:
        usage = super()._get_usage()
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"],
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self._count_reasoning_tokens()},
            "total_tokens": usage["total_tokens"],
        }

    def _count_reasoning_tokens(self) -> int:
        """Return the number of output tokens up to the end of the reasoning, its tags included."""
        if not (self._output and self._output[0]["type"] == "reasoning"):
            return 0
        pieces = [self.token_decoder[token][1] for token in self._token_ids]
        reasoning, tag, _ = b"".join(pieces).partition(THINK_END.encode())
        offsets = itertools.accumulate(map(len, pieces[:-1]), initial=0)
        return sum(offset < len(reasoning) + len(tag) for offset in offsets)
