"""Handles /v1/completions, /v1/chat/completions and /v1/responses."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from trtllm_dyndraft.config.sampling import SamplingParams
from trtllm_dyndraft.serve.chat_output import ChatOutputPlanner
from trtllm_dyndraft.serve.engine_client import EngineClient
from trtllm_dyndraft.serve.errors import ApiError
from trtllm_dyndraft.serve.formatters import ChatFormatter, CompletionFormatter, ResponseFormatter
from trtllm_dyndraft.serve.logprobs import TokenDecoder
from trtllm_dyndraft.serve.metrics import ServerMetrics
from trtllm_dyndraft.serve.output_collector import ChoiceDelta, OutputCollector
from trtllm_dyndraft.serve.output_parser import OutputSyntax
from trtllm_dyndraft.serve.prompts import PromptEncoder
from trtllm_dyndraft.serve.protocol import ChatRequest, CompletionRequest, StreamOptions
from trtllm_dyndraft.serve.responses_formatter import ResponsesFormatter
from trtllm_dyndraft.serve.responses_protocol import ResponsesRequest
from trtllm_dyndraft.serve.settings import ServerSettings
from trtllm_dyndraft.serve.uploads import Upload, UploadBuffer

AnyRequest = CompletionRequest | ChatRequest
REQUEST_TYPES: dict[str, type[AnyRequest]] = {
    "/v1/completions": CompletionRequest,
    "/v1/chat/completions": ChatRequest,
    "/v1/responses": ResponsesRequest,
}

MAX_PROMPT_LOGPROBS = 2_000_000  # per request; the engine thread builds one object for each

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class CompletionHandler:
    """A raw ASGI application for these endpoints, so that a chunk costs one `send`."""

    def __init__(
        self, engine: EngineClient, metrics: ServerMetrics, settings: ServerSettings
    ) -> None:
        self._engine = engine
        info = engine.info
        self._metrics = metrics
        self._settings = settings
        self._encoder = PromptEncoder(
            info.tokenizer, info.max_seq_len, settings.chat_template, settings.tool_parser
        )
        self._planner = ChatOutputPlanner(info.tokenizer, settings.reasoning_parser)
        self._uploads = UploadBuffer(settings)
        self._token_decoder = TokenDecoder(info.tokenizer)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._uploads.open_upload() as upload:
            try:
                body = await self._uploads.read_body(upload, Request(scope, receive))
            except ClientDisconnect:
                return
            request = REQUEST_TYPES[scope["path"]].from_json(body)
            del body
            try:
                await _run_until_disconnect(
                    self._serve_request(request, upload, scope, receive, send), receive
                )
            except ApiError as error:
                raise error.rename_fields(request.field_aliases) from None

    async def _serve_request(
        self, request: AnyRequest, upload: Upload, scope: Scope, receive: Receive, send: Send
    ) -> None:
        params = request.to_sampling_params()
        self._validate_request(request, params)
        with self._engine.admit_request(
            request.num_prompts * params.n, request.stream
        ) as collector:
            prompts = await self._encoder.encode_request(
                request, params.add_special_tokens, upload.num_bytes
            )
            _validate_prompt_logprobs(params, prompts)
            syntax = None
            if isinstance(request, ChatRequest):
                prompter = self._encoder.tool_prompter
                tool_format = prompter.tool_format if prompter else None
                syntax, params = self._planner.plan_output(request, params, prompts[0], tool_format)
            request.clear_inputs()
            self._uploads.release_upload(upload)
            self._engine.submit_request(
                collector, prompts, params, request.cache_salt, request.is_prompt_only
            )
            # A stream's headers wait for the first token too, so that a rejection sets the status.
            deltas = await collector.take_deltas()
            formatter = self._create_formatter(request, params, collector, prompts, syntax)
            if request.stream:
                await self._stream_response(formatter, deltas, params, send)
                return
            if params.logprobs is None:
                body = formatter.format_body(deltas)
            else:  # Formatting logprobs on the event loop would delay the streams.
                body = await asyncio.to_thread(formatter.format_body, deltas)
            await Response(body, media_type="application/json")(scope, receive, send)

    def _validate_request(self, request: AnyRequest, params: SamplingParams) -> None:
        limit = min(self._settings.max_choices, self._engine.capacity)
        if request.num_prompts * params.n > limit:
            raise ApiError(
                f"a request may have at most {limit} choices, and this one has "
                f"{request.num_prompts} prompts with n={params.n}",
                "n" if params.n > 1 else "prompt",
            )
        has_text = self._engine.info.tokenizer is not None and params.detokenize
        if isinstance(request, ChatRequest) and request.get_functions() and not has_text:
            raise ApiError("tools need text: remove detokenize or skip_tokenizer_init", "tools")

    def _create_formatter(
        self,
        request: AnyRequest,
        params: SamplingParams,
        collector: OutputCollector,
        prompts: list[list[int]],
        syntax: OutputSyntax | None,
    ) -> ResponseFormatter:
        has_text = self._engine.info.tokenizer is not None and params.detokenize
        common_args = (
            collector,
            self._settings.served_model_name,
            self._token_decoder,
            params.logprobs,
            request.return_token_ids or not has_text,
            request.stream_options or StreamOptions(continuous_usage_stats=not has_text),
        )
        if isinstance(request, ResponsesRequest):
            return ResponsesFormatter(*common_args, syntax, request.echoed_fields)
        if isinstance(request, ChatRequest):
            return ChatFormatter(*common_args, syntax)
        echoes = [
            (prompt if isinstance(prompt, str) else self._token_decoder.decode_tokens(ids), ids)
            for prompt, ids in zip(request.prompt, prompts, strict=True)
            if request.echo
        ]
        return CompletionFormatter(*common_args, echoes)

    async def _stream_response(
        self,
        formatter: ResponseFormatter,
        deltas: list[ChoiceDelta],
        params: SamplingParams,
        send: Send,
    ) -> None:
        collector = formatter.collector
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while True:
            if params.prompt_logprobs is None:
                events = formatter.format_events(deltas)
            else:  # One chunk holds the logprobs of a whole prompt.
                events = await asyncio.to_thread(formatter.format_events, deltas)
            if collector.is_drained:
                break
            await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
            try:
                deltas = await collector.take_deltas()
            except ApiError as error:
                self._metrics.observe_error(error.status)
                events = formatter.format_error(error)
                break
        await send({"type": "http.response.body", "body": events.encode()})


def _validate_prompt_logprobs(params: SamplingParams, prompts: list[list[int]]) -> None:
    if params.prompt_logprobs is None:
        return
    num_tokens = sum(map(len, prompts))
    num_logprobs = params.n * num_tokens * (params.prompt_logprobs + 1)
    if num_logprobs > MAX_PROMPT_LOGPROBS:
        raise ApiError(
            f"echo with logprobs={params.prompt_logprobs}, n={params.n} and {num_tokens} prompt "
            f"tokens needs {num_logprobs} logprobs; the limit is {MAX_PROMPT_LOGPROBS}",
            "logprobs",
        )


async def _run_until_disconnect(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Run `work`, and cancel it if the client disconnects."""
    # Once the body has been read, the only message left to receive is the disconnect.
    work_task, disconnect_task = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([work_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
        if work_task.done():
            work_task.result()
    finally:
        work_task.cancel()
        disconnect_task.cancel()
