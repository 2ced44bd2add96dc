"""A streaming client for an OpenAI-compatible server. It records when each chunk arrives."""

from __future__ import annotations

import json
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from trtllm_dyndraft.bench.data.samples import Chat, Sample
from trtllm_dyndraft.bench.runner import SamplingOptions

MAX_ERROR_CHARS = 200


@dataclass(slots=True)
class StreamedResponse:
    """The timings and token counts of one request. Times are `time.perf_counter` seconds."""

    start_time: float
    chunk_times: list[float] = field(default_factory=list)
    """The arrival time of each chunk. With speculation, a chunk may hold several tokens."""
    end_time: float = 0.0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    content: list[str] = field(default_factory=list)
    """The chunks of a chat's reply."""
    tokens_per_iter: float | None = None
    error: str | None = None
    _has_text: bool = False

    @property
    def ttft_ms(self) -> float:
        return 1000 * (self.chunk_times[0] - self.start_time)

    @property
    def latency_ms(self) -> float:
        return 1000 * (self.end_time - self.start_time)

    @property
    def tpot_ms(self) -> float | None:
        """The time per output token after the first."""
        if self.output_tokens < 2:
            return None
        return (self.latency_ms - self.ttft_ms) / (self.output_tokens - 1)

    def process_event(self, event: dict[str, Any], now: float) -> None:
        """Record one server-sent event, received at time `now`."""
        if event.get("error") or event.get("object") == "error":
            raise ValueError(_get_error_message(event))
        if usage := event.get("usage"):
            self.input_tokens = usage["prompt_tokens"]
            self.output_tokens = usage["completion_tokens"]
            self.cached_tokens = (usage.get("prompt_tokens_details") or {}).get(
                "cached_tokens"
            ) or 0
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            if content := delta.get("content"):
                self.content.append(content)
            has_text = bool(choice.get("text")) or any(v for k, v in delta.items() if k != "role")
            is_last = bool(choice.get("finish_reason"))
            # A server without a tokenizer streams tokens with no text, so empty chunks count,
            # except those that only open or close the response.
            is_delimiter = self._has_text if is_last else "role" in delta
            if has_text or not is_delimiter:
                self.chunk_times.append(now)
            self._has_text |= has_text
            if is_last:
                self.end_time = now
                self.tokens_per_iter = choice.get("avg_decoded_tokens_per_iter")


def encode_request(
    model: str, sample: Sample, sampling: SamplingOptions, seed: int, cache_salt: str | None = None
) -> tuple[str, bytes]:
    """Return the route and the body for `sample`. The server applies any chat template."""
    body = {
        "model": model,
        "max_tokens": sample.output_len,
        "seed": seed,
        "stream": True,
        "stream_options": {"include_usage": True},
        **sampling.to_params(),
    }
    optional_fields = {
        "ignore_eos": sample.ignore_eos,
        "response_format": sample.response_format,
        "cache_salt": cache_salt,
    }
    body |= {name: value for name, value in optional_fields.items() if value}
    if isinstance(sample.prompt, Chat):
        return "chat/completions", json.dumps(body | {"messages": sample.prompt.messages}).encode()
    return "completions", json.dumps(body | {"prompt": sample.prompt}).encode()


def open_session(timeout_s: float, api_key: str | None) -> aiohttp.ClientSession:
    """Open a session with no connection limit. `timeout_s` bounds each connect and each read."""
    authorization = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    return aiohttp.ClientSession(
        headers={"Content-Type": "application/json", **authorization},
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(connect=timeout_s, sock_read=timeout_s),
    )


async def fetch_model_name(session: aiohttp.ClientSession, url: str) -> str:
    """Return the first model that the server lists at `url`."""
    try:
        async with session.get(url, allow_redirects=False) as response:
            await _raise_for_status(response)
            return (await response.json())["data"][0]["id"]
    except (TimeoutError, aiohttp.ClientError, ValueError, LookupError) as error:
        raise ValueError(
            f"cannot list the models at {url} ({error}): check --base-url, or give --model"
        ) from None


async def stream_request(session: aiohttp.ClientSession, url: str, body: bytes) -> StreamedResponse:
    """Send a request and read its response. A failure sets `error` instead of raising."""
    stream = StreamedResponse(time.perf_counter())
    try:
        async with session.post(url, data=body, allow_redirects=False) as response:
            await _raise_for_status(response)
            await _read_events(response, stream)
        if not stream.end_time:
            raise ValueError("the stream ended without a finish_reason")
        if not stream.input_tokens:
            raise ValueError("the server sent no usage, so tokens cannot be counted")
    except TimeoutError:
        stream.error = "timed out"
    except (aiohttp.ClientError, ValueError) as error:
        stream.error = str(error)[:MAX_ERROR_CHARS] or type(error).__name__
    except (KeyError, TypeError, AttributeError):
        stream.error = "an event is not in OpenAI's format"
    if stream.error:
        stream.end_time = time.perf_counter()
    return stream


async def _raise_for_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        text = await response.text(errors="replace")
        try:
            message = _get_error_message(json.loads(text))
        except (ValueError, AttributeError):
            message = text
        raise ValueError(f"HTTP {response.status}: {message[:MAX_ERROR_CHARS]}")


async def _read_events(response: aiohttp.ClientResponse, stream: StreamedResponse) -> None:
    incomplete_line = b""
    async for data in response.content.iter_any():
        now = time.perf_counter()
        *lines, incomplete_line = (incomplete_line + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) != b"[DONE]":
                stream.process_event(json.loads(payload.decode()), now)


def _get_error_message(body: dict[str, Any]) -> str:
    error = body.get("error") or body
    return str(error.get("message", error) if isinstance(error, dict) else error)
