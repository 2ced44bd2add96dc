"""Saves a benchmark's result when it ends, whether it completes, fails or is interrupted."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Self

from trtllm_dyndraft.bench.report import Report
from trtllm_dyndraft.bench.result_file import ResultFile
from trtllm_dyndraft.paths import is_stream

CHECKPOINT_REASON = "the benchmark is still running, or its process was killed"
MAX_REASON_CHARS = 200


class ResultRecorder[R: Report]:
    """Saves the report that `get_result` returns, which is None until something is measured."""

    result: R
    """The saved report. A `record` block sets it, unless nothing was measured."""

    def __init__(
        self,
        path: Path | str | None,
        get_result: Callable[[], R | None],
        print_partial: Callable[[R], object] = lambda result: result.print_summary(),
    ) -> None:
        self.file = None if path is None else ResultFile(path)
        self._get_result, self._print_partial = get_result, print_partial
        self._is_recording = False

    @contextmanager
    def record(self) -> Iterator[Self]:
        """Save the result when the outermost block exits.

        After an exception, the result is marked partial, saved and printed, and the exception
        propagates.
        """
        if self._is_recording:
            yield self
            return
        self._is_recording, partial_reason = True, None
        try:
            with _interrupt_on_sigterm():
                yield self
        except BaseException as error:
            partial_reason = _describe_exception(error)
            raise
        finally:
            self._is_recording = False
            if result := self._get_result():
                self.result = result.mark_partial(partial_reason) if partial_reason else result
                try:
                    self.result.save(self.file)
                except OSError:  # The caller will not get to print it.
                    self._print_partial(self.result)
                    raise
                if partial_reason:
                    self._print_partial(self.result)

    def save_checkpoint(self) -> None:
        """Save the result so far as partial, so that it survives SIGKILL."""
        if self.file and not is_stream(self.file.path) and (result := self._get_result()):
            text = result.mark_partial(CHECKPOINT_REASON).to_json()
            self.file.save(text, CHECKPOINT_REASON, is_checkpoint=True)


@contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """Make SIGTERM raise KeyboardInterrupt, unless the program has its own handler."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _call_sigint_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _call_sigint_handler(signal_number: int, frame: FrameType | None) -> None:
    """Call the SIGINT handler. That of `asyncio.run` cancels its tasks before it raises."""
    handler = signal.getsignal(signal.SIGINT)
    (handler if callable(handler) else signal.default_int_handler)(signal_number, frame)


def _describe_exception(error: BaseException) -> str:
    """Return the `partial_reason` of a benchmark that `error` ended."""
    if isinstance(error, KeyboardInterrupt):
        return "the benchmark was interrupted"
    message = " ".join(str(error).split()) or type(error).__name__
    return f"the benchmark failed: {message[:MAX_REASON_CHARS]}"
