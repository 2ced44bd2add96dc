"""One-way message channels between the two processes: msgpack over ZeroMQ IPC sockets.

The sockets must be in a directory that only this user can enter. They have no authentication,
and `SamplingParams` is pickled, because msgpack has no integers above 64 bits.

The queues have no high-water mark, so a send never blocks. Admission control bounds both: a front
end that reads no outputs completes no request, and so stops admitting new ones.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import threading
from pathlib import Path
from typing import Any

import msgspec
import zmq

from trtllm_dyndraft.config.sampling import SamplingParams

INPUT_SOCKET, OUTPUT_SOCKET = "inputs", "outputs"
MAX_MESSAGES_PER_RECEIVE = 64


class Sender:
    """The connecting end. Any thread may send; messages are dropped once the receiver is gone."""

    def __init__(self, path: Path) -> None:
        self._encoder = msgspec.msgpack.Encoder(enc_hook=_encode_extra_type)
        self._lock = threading.Lock()
        self._socket = _create_socket(zmq.PUSH)
        self._socket.reconnect_ivl = -1  # Another user could recreate a deleted path.
        self._socket.connect(_format_address(path))

    def send_message(self, message: object) -> None:
        with self._lock, contextlib.suppress(zmq.Again):
            self._socket.send(self._encoder.encode(message), zmq.DONTWAIT)

    def close(self) -> None:
        self._socket.close()


class Receiver[MessageT]:
    """The binding end, for one thread. It must exist before its `Sender`."""

    def __init__(self, path: Path, message_type: Any) -> None:
        address = _format_address(path)
        self._decoder = msgspec.msgpack.Decoder(
            message_type, dec_hook=lambda _, data: pickle.loads(data)
        )
        self._socket = _create_socket(zmq.PULL)
        self._socket.bind(address)

    def fileno(self) -> int:
        """Return an edge-triggered descriptor: wait on it only after draining the queue."""
        return self._socket.fileno()

    def receive_messages(self) -> list[MessageT]:
        """Return up to `MAX_MESSAGES_PER_RECEIVE` queued messages, without blocking."""
        messages: list[MessageT] = []
        with contextlib.suppress(zmq.Again):
            while len(messages) < MAX_MESSAGES_PER_RECEIVE:
                messages.append(self._decoder.decode(self._socket.recv(zmq.DONTWAIT)))
        return messages

    def close(self) -> None:
        self._socket.close()


def _create_socket(socket_type: int) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(socket_type)
    socket.hwm = socket.linger = 0
    return socket


def _format_address(path: Path) -> str:
    if len(os.fsencode(path)) > zmq.IPC_PATH_MAX_LEN:
        raise OSError(
            f"the socket path {path} exceeds {zmq.IPC_PATH_MAX_LEN} bytes: set a shorter $TMPDIR"
        )
    return f"ipc://{path}"


def _encode_extra_type(value: Any) -> Any:
    """Encode `SamplingParams`, or a NumPy value in the stats."""
    return pickle.dumps(value) if isinstance(value, SamplingParams) else value.tolist()
