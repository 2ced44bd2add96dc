"""Runs `trtllm-dyndraft serve` on a free local port."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from urllib.request import ProxyHandler, build_opener


@contextlib.contextmanager
def run_server(*arguments):
    """Yield the server's URL once it is healthy. Raise RuntimeError if it exits first."""
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "trtllm_dyndraft", "serve", *arguments]
    command += ["--host=127.0.0.1", f"--port={port}"]
    with (
        tempfile.TemporaryFile("w+") as log,  # The access log would hide the results.
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            while not is_healthy(url):
                if server.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"the server exited:\n{log.read()}")
                time.sleep(0.5)
            yield url
        finally:
            server.terminate()


def is_healthy(url):
    with (
        contextlib.suppress(OSError),
        build_opener(ProxyHandler({})).open(f"{url}/health", None, 5),
    ):
        return True
    return False
