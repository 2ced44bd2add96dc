"""The thread that builds and runs an engine. Other threads send it tasks through a queue."""

from __future__ import annotations

import gc
import logging
import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

import torch

from trtllm_dyndraft.engine.engine import Engine
from trtllm_dyndraft.engine.request import Request

logger = logging.getLogger(__name__)

type OutputCallback = Callable[[dict[str, Any] | None, list[Request]], None]
"""Receives an iteration's stats, or None outside an iteration, and the requests that changed."""


class Executor:
    """Keeps all torch work on one thread, because streams, modes and CPU pools are per thread."""

    _engine: Engine

    def __init__(self, build_engine: Callable[[], Engine], output_callback: OutputCallback) -> None:
        self.failure: BaseException | None = None
        self.is_open = self._is_running = True
        self._output_callback = output_callback
        self._pending_requests: dict[Request, None] = {}  # their final output is not published yet
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()  # No task is queued once `is_open` is False.
        startup: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._run_loop, args=(build_engine, startup), name="trtllm_dyndraft", daemon=True
        )
        self._thread.start()
        try:
            startup.result()
        except BaseException:
            self._is_running = False
            raise

    @property
    def is_engine_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def submit_requests(self, requests: list[Request]) -> None:
        """Queue `requests` together, so that no iteration sees only some of them."""

        def add_requests() -> None:
            unfinished = [request for request in requests if not request.finish_reason]
            self._pending_requests.update(dict.fromkeys(unfinished))
            self._engine.scheduler.add_requests(unfinished)

        self._queue_task(add_requests)

    def abort_requests(self, requests: Iterable[Request]) -> None:
        """Cancel those of `requests` that have not finished. After shutdown it has no effect."""
        self._tasks.put(lambda: self._finish_aborted_requests(requests))

    def run_on_engine_thread[T](self, function: Callable[[Engine], T]) -> T:
        """Run `function` between two iterations, and return its result."""
        if self.is_engine_thread:  # The caller is a listener or a finalizer.
            return function(self._engine)
        future: Future[T] = Future()
        self._queue_task(lambda: _set_future_result(future, lambda: function(self._engine)))
        return future.result()

    def shutdown(self) -> None:
        """Cancel the unfinished requests, and free the device memory."""
        self._tasks.put(lambda: setattr(self, "_is_running", False))
        if not self.is_engine_thread:
            self._thread.join()

    def _queue_task(self, task: Callable[[], None]) -> None:
        with self._lock:
            if not self.is_open:
                state = f"has failed: {self.failure!r}" if self.failure else "has been shut down"
                raise RuntimeError(f"the engine {state}") from self.failure
            self._tasks.put(task)

    @torch.inference_mode()
    def _run_loop(self, build_engine: Callable[[], Engine], startup: Future[None]) -> None:
        _set_future_result(startup, lambda: setattr(self, "_engine", build_engine()))
        if startup.exception():
            return
        device = self._engine.runner.device
        if device.type == "cuda":  # A collection that traversed all of torch would idle the GPU.
            gc.collect()
            gc.freeze()
        try:
            while self._is_running:
                self._run_tasks(block=not self._engine.has_work)
                if self._is_running and (result := self._engine.step()):
                    self._publish_outputs(result.stats, result.updated_requests)
        except BaseException as error:
            logger.exception("The engine has failed")
            self.failure = error
        with self._lock:
            self.is_open = False
        self._run_tasks(block=False)
        error_text = f"the engine has failed: {self.failure!r}" if self.failure else None
        self._finish_aborted_requests(list(self._pending_requests), error_text)
        # The remaining requests finished in a step that then failed.
        self._publish_outputs(None, list(self._pending_requests))
        del self._engine
        if device.type == "cuda" and not self.failure:
            gc.unfreeze()
            gc.collect()
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()

    def _run_tasks(self, block: bool) -> None:
        while block or not self._tasks.empty():
            self._tasks.get()()
            block = False

    def _finish_aborted_requests(
        self, requests: Iterable[Request], error: str | None = None
    ) -> None:
        unfinished = [request for request in requests if not request.finish_reason]
        for request in unfinished:
            request.mark_finished("error" if error else "cancelled", error)
        self._engine.scheduler.abort_requests(unfinished)
        self._publish_outputs(None, unfinished)

    def _publish_outputs(self, stats: dict[str, Any] | None, requests: list[Request]) -> None:
        for request in requests:
            if request.finish_reason:
                self._pending_requests.pop(request, None)
        if stats or requests:
            self._output_callback(stats, requests)


def _set_future_result[T](future: Future[T], function: Callable[[], T]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)
