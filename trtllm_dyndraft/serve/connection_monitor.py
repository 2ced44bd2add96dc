"""Closes connections whose client has stopped sending headers or reading its response."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from trtllm_dyndraft.serve.settings import ServerSettings

logger = logging.getLogger(__name__)

MAX_POLL_INTERVAL_S = 1.0


@dataclass(frozen=True, slots=True)
class _Wait:
    """What the server is waiting for on one connection. A change restarts the timeout."""

    cycle: Any
    """uvicorn's state of the latest request."""
    num_unsent_bytes: int
    """0 while waiting for a request's headers."""


class ConnectionMonitor:
    """Polls uvicorn's `H11Protocol` objects, which adds no work to sending a chunk.

    uvicorn's keep-alive timeout does not cover a new connection or one that has sent part of a
    request, and it has no write timeout. The application sees an abort as a disconnect.
    """

    def __init__(self, connections: Collection[Any], settings: ServerSettings) -> None:
        self._connections = connections
        self._settings = settings
        self._waits: dict[Any, tuple[_Wait, float]] = {}  # with the time at which each began

    async def run_forever(self) -> None:
        timeout_s = min(self._settings.read_timeout_s, self._settings.write_timeout_s)
        while True:
            await asyncio.sleep(min(MAX_POLL_INTERVAL_S, timeout_s / 4))
            self.abort_stalled_connections(time.monotonic())

    def abort_stalled_connections(self, now_s: float) -> None:
        previous_waits, self._waits = self._waits, {}
        for connection in self._connections:
            if (wait := _get_wait(connection)) is not None:
                previous_wait, start_s = previous_waits.get(connection, (None, now_s))
                self._waits[connection] = wait, start_s if wait == previous_wait else now_s

        settings = self._settings
        total_bytes = sum(wait.num_unsent_bytes for wait, _ in self._waits.values())
        for connection, (wait, start_s) in sorted(self._waits.items(), key=lambda item: item[1][1]):
            stalled_s, num_bytes = now_s - start_s, wait.num_unsent_bytes
            if not num_bytes:
                if stalled_s >= settings.read_timeout_s:
                    connection.transport.abort()
                continue
            # The last response is exempt: one client alone may exceed the limit while it reads.
            is_over_limit = total_bytes > max(settings.max_buffered_bytes, num_bytes)
            if stalled_s >= settings.write_timeout_s or (is_over_limit and stalled_s > 0):
                logger.info("Closing a connection with %d unread response bytes", num_bytes)
                connection.transport.abort()
                total_bytes -= num_bytes


def _get_wait(connection: Any) -> _Wait | None:
    num_unsent_bytes = connection.transport.get_write_buffer_size()
    is_between_requests = connection.cycle is None or connection.cycle.response_complete
    if num_unsent_bytes or (is_between_requests and connection.timeout_keep_alive_task is None):
        return _Wait(connection.cycle, num_unsent_bytes)
    return None
