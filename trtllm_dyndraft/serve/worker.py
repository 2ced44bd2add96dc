"""The engine process: it submits the front end's requests, and sends each iteration's outputs."""

from __future__ import annotations

import contextlib
import gc
import logging
import shutil
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from trtllm_dyndraft.config.sampling import RequestError
from trtllm_dyndraft.llmapi.backend import IterationStats
from trtllm_dyndraft.llmapi.llm import LLM
from trtllm_dyndraft.llmapi.outputs import RequestOutput
from trtllm_dyndraft.serve.channel import INPUT_SOCKET, OUTPUT_SOCKET, Receiver, Sender
from trtllm_dyndraft.serve.messages import (
    AbortRequest,
    AddRequest,
    ChoiceDiff,
    EngineInfo,
    EngineOutputs,
    InputMessage,
    Logprobs,
    PrefillResult,
    RequestFailed,
)
from trtllm_dyndraft.serve.settings import configure_logging

logger = logging.getLogger(__name__)

FAILURE_POLL_INTERVAL_S = 0.1
NUM_GRAMMAR_THREADS = 4


def run_worker(
    build_llm: Callable[[], LLM], control: Connection, socket_directory: str, log_level: str
) -> None:
    """Load the model, and serve until the engine fails or the front end closes `control`."""
    # Ctrl-C and service managers signal the process group, and the front end must drain first.
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, signal.SIG_IGN)
    configure_logging(log_level)
    with contextlib.suppress(ConnectionError), contextlib.ExitStack() as stack:
        # A killed front end cannot remove the directory.
        stack.callback(shutil.rmtree, socket_directory, ignore_errors=True)
        inputs = Receiver[InputMessage](Path(socket_directory, INPUT_SOCKET), InputMessage)
        outputs = Sender(Path(socket_directory, OUTPUT_SOCKET))
        try:
            llm = build_llm()
        except (ValueError, OSError) as error:
            control.send(str(error))
            return
        stack.callback(llm.shutdown)
        gc.freeze()  # A full collection over the loaded libraries would pause every stream.
        Worker(llm, outputs).run_loop(inputs, control)


@dataclass(slots=True)
class _PromptRoute:
    """Maps the `n` outputs of one prompt to the choices of a front-end request."""

    request_id: int
    prompt_index: int
    first_choice_index: int
    is_prompt_only: bool
    is_started: bool = False
    finished_indices: set[int] = field(default_factory=set)


class Worker:
    """Connects an `LLM` to the channels.

    A submitting thread adds entries to both tables before the engine sees their requests, and the
    engine thread removes them. So the tables need no lock.
    """

    def __init__(self, llm: LLM, sender: Sender) -> None:
        self._llm = llm
        self._sender = sender
        self._outputs: dict[int, list[RequestOutput]] = {}  # by the front end's request id
        self._routes: dict[int, _PromptRoute] = {}  # by the engine's request id
        self._grammar_pool = ThreadPoolExecutor(NUM_GRAMMAR_THREADS, "compile-grammar")
        self._submissions: dict[int, Future[None]] = {}  # unfinished, in `_grammar_pool`
        llm.add_listener(self._send_outputs)

    def run_loop(self, inputs: Receiver[InputMessage], control: Connection) -> None:
        llm, config = self._llm, self._llm.config
        control.send(
            EngineInfo(
                llm.tokenizer,
                llm.max_seq_len,
                config.max_batch_size,
                config.iter_stats_max_iterations,
            )
        )
        readers: list[Any] = [inputs, control]
        while llm.failure is None:
            if messages := inputs.receive_messages():
                try:
                    self._handle_requests([request for batch in messages for request in batch])
                except RuntimeError:
                    if llm.failure is None:
                        raise
            elif control in wait(readers, FAILURE_POLL_INTERVAL_S):
                return
        control.send(repr(llm.failure))

    def _handle_requests(self, requests: InputMessage) -> None:
        new_requests = []
        for request in requests:
            if isinstance(request, AddRequest) and request.params.guided_decoding:
                self._submit_in_background(request)
            elif isinstance(request, AddRequest):
                new_requests.append(request)
        if new_requests:
            self._submit_requests(new_requests)
        # Aborts come last, so that they follow the submission of their requests.
        for request in requests:
            if isinstance(request, AbortRequest):
                self._abort_request(request.request_id)

    def _submit_requests(self, requests: list[AddRequest]) -> None:
        with self._llm.paused():
            for request in requests:
                self._add_request(request)

    def _submit_in_background(self, request: AddRequest) -> None:
        """Submission compiles the request's grammar, which must not delay other requests."""
        future = self._grammar_pool.submit(self._submit_requests, [request])
        self._submissions[request.request_id] = future
        future.add_done_callback(lambda _: self._submissions.pop(request.request_id))

    def _abort_request(self, request_id: int) -> None:
        if future := self._submissions.get(request_id):
            future.cancel()
            future.add_done_callback(lambda _: self._abort_outputs(request_id))
        else:
            self._abort_outputs(request_id)

    def _abort_outputs(self, request_id: int) -> None:
        for output in self._outputs.get(request_id, ()):
            output.abort()

    def _add_request(self, request: AddRequest) -> None:
        """Submit each prompt. If one fails, the front end aborts the earlier ones."""
        request_id, params = request.request_id, request.params
        try:
            for index, prompt in enumerate(request.prompts):
                output = self._llm.generate_async(
                    prompt, params, streaming=True, cache_salt=request.cache_salt
                )
                self._outputs.setdefault(request_id, []).append(output)
                self._routes[output.request_id] = _PromptRoute(
                    request_id, index, index * params.n, request.is_prompt_only
                )
        except RequestError as error:
            self._sender.send_message(RequestFailed(request_id, str(error), error.param, 400))
        except Exception:
            logger.exception("A request could not be started")
            message = "the request could not be started"
            self._sender.send_message(RequestFailed(request_id, message, None, 500))

    def _send_outputs(self, stats: IterationStats | None, updated: list[RequestOutput]) -> None:
        if self._llm.failure is not None:  # `run_loop` reports it once, for all requests.
            return
        diffs: list[ChoiceDiff] = []
        prefills = []
        for output in updated:
            route = self._routes[output.request_id]
            if output.error:
                self._sender.send_message(RequestFailed(route.request_id, output.error, None, 500))
            else:
                if not route.is_started:
                    route.is_started = True
                    prefills.append(_build_prefill_result(output, route))
                diffs += _take_diffs(output, route)
            if output.finished:
                del self._routes[output.request_id]
                if all(other.finished for other in self._outputs.get(route.request_id, ())):
                    self._outputs.pop(route.request_id, None)
        self._sender.send_message(EngineOutputs(stats, diffs, prefills))


def _convert_logprobs(rows: list[dict[int, Any]]) -> list[Logprobs]:
    return [{token: entry.logprob for token, entry in row.items()} for row in rows]


def _build_prefill_result(output: RequestOutput, route: _PromptRoute) -> PrefillResult:
    rows = max((choice.prompt_logprobs for choice in output.outputs), key=len)
    logprobs = _convert_logprobs(rows[: len(output.prompt_token_ids) - 1])
    return PrefillResult(route.request_id, route.prompt_index, output.cached_tokens, logprobs)


def _take_diffs(output: RequestOutput, route: _PromptRoute) -> Iterator[ChoiceDiff]:
    for choice in output.outputs:
        text, token_ids, logprobs = choice.take_diff()
        if choice.index in route.finished_indices or not (token_ids or choice.finish_reason):
            continue
        if choice.finish_reason:
            route.finished_indices.add(choice.index)
        index = route.first_choice_index + choice.index
        if route.is_prompt_only:
            yield ChoiceDiff(route.request_id, index, "", [], [], "length", None, 0.0)
            continue
        yield ChoiceDiff(
            route.request_id,
            index,
            text,
            token_ids,
            _convert_logprobs(logprobs),
            choice.finish_reason,
            choice.stop_reason,
            choice.avg_decoded_tokens_per_iter,
        )
