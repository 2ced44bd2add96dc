"""The front end's client of the engine process: admission control and output routing."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Iterator

from trtllm_dyndraft.config.sampling import SamplingParams
from trtllm_dyndraft.serve.channel import MAX_MESSAGES_PER_RECEIVE
from trtllm_dyndraft.serve.engine_process import EngineConnection
from trtllm_dyndraft.serve.errors import ApiError
from trtllm_dyndraft.serve.messages import AbortRequest, AddRequest, EngineOutputs, InputMessage
from trtllm_dyndraft.serve.metrics import ServerMetrics
from trtllm_dyndraft.serve.output_collector import OutputCollector

logger = logging.getLogger(__name__)

MAX_BATCH_DELAY_S = 0.004
"""The longest time that a request waits for others that are still being tokenised."""
_ENGINE_DEAD_MESSAGE = "the engine has stopped: see the server's log"


class EngineClient:
    """Runs on the event loop. At most `capacity` choices are in progress at once."""

    def __init__(self, connection: EngineConnection, metrics: ServerMetrics, capacity: int) -> None:
        self.info = connection.info
        self.capacity = capacity
        self.failure: str | None = None
        """The reason that the engine stopped, or None while it runs."""
        self._connection = connection
        self._metrics = metrics
        self._request_ids = itertools.count()
        self._collectors: dict[int, OutputCollector] = {}
        self._unsubmitted_ids: set[int] = set()
        self._num_choices = 0
        self._send_buffer: InputMessage = []
        self._flush_timer: asyncio.TimerHandle | None = None

    def start_receiving(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_reader(self._connection.outputs.fileno(), self._receive_outputs)
        loop.add_reader(self._connection.control.fileno(), self._handle_engine_exit)
        self._receive_outputs()

    def check_alive(self) -> None:
        if self.failure is not None:
            raise ApiError(_ENGINE_DEAD_MESSAGE, status=503)

    @contextlib.contextmanager
    def admit_request(
        self, num_choices: int, is_streamed: bool, extra_capacity: int = 0
    ) -> Iterator[OutputCollector]:
        """Reserve capacity for `num_choices`. A request that is unfinished on exit is aborted."""
        self.check_alive()
        if self._num_choices + num_choices > self.capacity + extra_capacity:
            raise ApiError(f"the queue is full ({self.capacity} choices): retry later", status=429)
        request_id = next(self._request_ids)
        collector = OutputCollector(request_id, num_choices, is_streamed)
        self._collectors[request_id] = collector
        self._unsubmitted_ids.add(request_id)
        self._num_choices += num_choices
        try:
            yield collector
        finally:
            del self._collectors[request_id]
            self._num_choices -= num_choices
            if request_id in self._unsubmitted_ids:
                self._unsubmitted_ids.remove(request_id)
            elif not collector.is_finished:
                self._enqueue_request(AbortRequest(request_id))

    def submit_request(
        self,
        collector: OutputCollector,
        prompts: list[list[int]],
        params: SamplingParams,
        cache_salt: str | None = None,
        is_prompt_only: bool = False,
    ) -> None:
        collector.num_prompt_tokens = sum(map(len, prompts))
        self._unsubmitted_ids.remove(collector.request_id)
        self._enqueue_request(
            AddRequest(collector.request_id, prompts, params, cache_salt, is_prompt_only)
        )

    def fail_requests(self, message: str) -> None:
        for collector in self._collectors.values():
            collector.set_error(ApiError(message, status=503))

    def _enqueue_request(self, request: AddRequest | AbortRequest) -> None:
        """Buffer concurrent requests into one message, so that they start in one iteration."""
        loop = asyncio.get_running_loop()
        self._send_buffer.append(request)
        if not self._unsubmitted_ids:
            loop.call_soon(self._flush_requests)
        elif self._flush_timer is None:
            self._flush_timer = loop.call_later(MAX_BATCH_DELAY_S, self._flush_requests)

    def _flush_requests(self) -> None:
        if self._flush_timer is not None:
            self._flush_timer.cancel()
            self._flush_timer = None
        requests, self._send_buffer = self._send_buffer, []
        if requests:
            self._connection.inputs.send_message(requests)

    def _receive_outputs(self) -> None:
        """Handle a bounded batch of messages, so that a backlog cannot starve the event loop."""
        messages = self._connection.outputs.receive_messages()
        if len(messages) == MAX_MESSAGES_PER_RECEIVE:
            asyncio.get_running_loop().call_soon(self._receive_outputs)
        for message in messages:
            if isinstance(message, EngineOutputs):
                self._dispatch_outputs(message)
            elif collector := self._collectors.get(message.request_id):
                collector.set_error(ApiError(message.message, message.param, message.http_status))

    def _dispatch_outputs(self, outputs: EngineOutputs) -> None:
        now_s = time.perf_counter()
        for prefill in outputs.prefills:
            if collector := self._collectors.get(prefill.request_id):
                collector.num_cached_tokens += prefill.num_cached_tokens
                collector.prompt_logprobs[prefill.prompt_index] = prefill.logprobs
                self._metrics.observe_cached_tokens(prefill.num_cached_tokens)
        for diff in outputs.diffs:
            if (collector := self._collectors.get(diff.request_id)) is None or collector.error:
                continue
            collector.add_diff(diff)
            if collector.first_token_s is None:
                collector.first_token_s = now_s
                self._metrics.observe_first_token(collector, now_s)
            if collector.is_finished:
                self._metrics.observe_finish(collector, now_s)
        if outputs.stats is not None:
            self._metrics.observe_iteration(outputs.stats)
        elif not self._collectors:  # The last request was aborted, and no iteration follows.
            self._metrics.observe_idle()

    def _handle_engine_exit(self) -> None:
        control = self._connection.control
        asyncio.get_running_loop().remove_reader(control.fileno())
        try:
            self.failure = control.recv()
        except (EOFError, OSError):
            self.failure = "its process exited"
        logger.error("The engine has stopped: %s", self.failure)
        self.fail_requests(_ENGINE_DEAD_MESSAGE)
