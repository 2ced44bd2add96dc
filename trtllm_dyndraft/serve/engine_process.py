"""Starts and stops the engine process."""

from __future__ import annotations

import contextlib
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from trtllm_dyndraft.llmapi.llm import LLM
from trtllm_dyndraft.serve.channel import INPUT_SOCKET, OUTPUT_SOCKET, Receiver, Sender
from trtllm_dyndraft.serve.messages import EngineInfo, OutputMessage
from trtllm_dyndraft.serve.worker import run_worker

SHUTDOWN_TIMEOUT_S = 20.0


@dataclass(frozen=True)
class EngineConnection:
    info: EngineInfo
    inputs: Sender
    outputs: Receiver[OutputMessage]
    control: Connection
    """Carries `EngineInfo`, then at most one failure message. EOF means that the peer has exited,
    which a ZeroMQ socket does not report."""


@contextlib.contextmanager
def launch_engine_process(
    build_llm: Callable[[], LLM], log_level: str
) -> Iterator[EngineConnection]:
    """Yield the connection to a loaded engine. `build_llm` is pickled and called in its process."""
    with (
        tempfile.TemporaryDirectory(prefix="dyndraft-") as directory,  # mode 0700
        contextlib.closing(
            Receiver[OutputMessage](Path(directory, OUTPUT_SOCKET), OutputMessage)
        ) as outputs,
    ):
        control, worker_control = multiprocessing.Pipe()
        process = multiprocessing.get_context("spawn").Process(
            target=run_worker, args=(build_llm, worker_control, directory, log_level), name="engine"
        )
        with worker_control:
            process.start()
        try:
            with control:
                info = _receive_engine_info(control)
                with contextlib.closing(Sender(Path(directory, INPUT_SOCKET))) as inputs:
                    yield EngineConnection(info, inputs, outputs, control)
            process.join(SHUTDOWN_TIMEOUT_S)
        finally:
            process.kill()
            process.join()


def _receive_engine_info(control: Connection) -> EngineInfo:
    try:
        message = control.recv()
    except EOFError:
        raise ChildProcessError("the engine process exited while loading the model") from None
    if isinstance(message, str):
        raise ValueError(message)
    return message
