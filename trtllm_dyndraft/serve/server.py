"""Runs the server, from binding the port to draining on SIGTERM."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import math
import resource
import signal
import socket
from collections.abc import Callable

import uvicorn

from trtllm_dyndraft.llmapi.llm import LLM
from trtllm_dyndraft.serve.app import build_app
from trtllm_dyndraft.serve.connection_monitor import ConnectionMonitor
from trtllm_dyndraft.serve.engine_client import EngineClient
from trtllm_dyndraft.serve.engine_process import EngineConnection, launch_engine_process
from trtllm_dyndraft.serve.metrics import ServerMetrics
from trtllm_dyndraft.serve.settings import ServerSettings, configure_logging

logger = logging.getLogger(__name__)

KEEP_ALIVE_S = 75
"""Longer than clients and proxies keep idle connections, so that they are the ones to close."""
ERROR_DELIVERY_TIMEOUT_S = 2
"""After the drain, the time that clients get to read their errors."""


def run_server(build_llm: Callable[[], LLM], settings: ServerSettings) -> None:
    """Serve until SIGINT or SIGTERM. `build_llm` is called in the engine process."""
    configure_logging(settings.log_level)
    with contextlib.suppress(ValueError):  # A full queue needs more than 1,024 descriptors.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        bind_socket(settings.host, settings.port) as listener,
        launch_engine_process(build_llm, settings.log_level) as connection,
    ):
        server = _Server(connection, settings)
        # uvicorn raises the signal again once it has drained, and the engine has yet to shut down.
        for signum in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signum, server.handle_exit)
        server.run([listener])
    if server.engine.failure is not None:
        raise ChildProcessError(f"the engine had stopped: {server.engine.failure}")


def bind_socket(host: str, port: int) -> socket.socket:
    """Bind the port before the model loads. Connections are refused until the server listens."""
    try:
        family, _, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, socket.SOCK_STREAM, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return listener


class _Server(uvicorn.Server):
    """uvicorn, with the engine client on its event loop."""

    def __init__(self, connection: EngineConnection, settings: ServerSettings) -> None:
        info = connection.info
        metrics = ServerMetrics(settings.served_model_name, info.iter_stats_max_iterations)
        self.engine = EngineClient(
            connection, metrics, info.max_batch_size + settings.max_queue_len
        )
        self._settings = settings
        config = uvicorn.Config(
            build_app(self.engine, metrics, settings),
            http="h11",  # It limits the size of headers, and ConnectionMonitor reads its state.
            lifespan="off",
            ws="none",
            log_config=None,
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=math.ceil(settings.drain_timeout_s)
            + ERROR_DELIVERY_TIMEOUT_S,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.engine.start_receiving()
        monitor = ConnectionMonitor(self.server_state.connections, self._settings)
        self._monitor_task = asyncio.create_task(monitor.run_forever())
        gc.freeze()
        await super().startup(sockets)
        for listener in sockets or ():
            host, port = listener.getsockname()[:2]
            url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
            logger.info("Serving %s at %s", self._settings.served_model_name, url)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(
            self._settings.drain_timeout_s, self.engine.fail_requests, "the server is shutting down"
        )
        await super().shutdown(sockets)
        self._monitor_task.cancel()
