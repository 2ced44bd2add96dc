"""Start Python programs by forking a process that has already imported their libraries.

`python -m tests.integration.trtllm.simulation.fork_server MODULE...` imports each MODULE and then
serves `Process` requests on the Unix socket that `ADDRESS_VARIABLE` names.
"""

import gc
import importlib
import multiprocessing
import os
import runpy
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Client, Listener

ADDRESS_VARIABLE = "SIMULATION_FORK_SERVER"
SETUP_VARIABLE = "SIMULATION_SETUP_CODE"
"""Python code that each process runs first, as `site` runs a .pth file."""


class Process:
    """A program started by the fork server. `argv` is `[module, *arguments]`."""

    def __init__(self, argv, env, cwd, stdout, stderr):
        self._connection = Client(env[ADDRESS_VARIABLE])
        self._connection.send((list(map(str, argv)), dict(env), cwd, stdout, stderr))
        self.pid = self._connection.recv()

    def is_running(self):
        return not self._connection.poll()

    def wait(self, timeout=None):
        """Return the exit status."""
        if not self._connection.poll(timeout):
            raise TimeoutError(f"process {self.pid} is still running after {timeout} s")
        try:
            return self._connection.recv()
        except EOFError:
            return -1

    def send_signal(self, signal_number):
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal_number)


def run_program(connection):
    argv, env, cwd, stdout, stderr = connection.recv()
    connection.send(os.getpid())
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    sys.argv, status = argv, 0
    try:
        exec(env.get(SETUP_VARIABLE, ""), {})
        runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as error:
        status = error.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    connection.send(status)
    os._exit(0)


def exit_with_parent():
    """Kill the server and all of its children when the test session closes standard input."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def serve_forever(module_names):
    for name in module_names:
        importlib.import_module(name)
    gc.freeze()  # Keeps gc.collect() in the children fast, and their memory shared.
    threading.Thread(target=exit_with_parent, daemon=True).start()
    with Listener(os.environ[ADDRESS_VARIABLE], backlog=16) as listener:
        while True:
            with listener.accept() as connection:
                context = multiprocessing.get_context("fork")
                context.Process(target=run_program, args=(connection,)).start()


if __name__ == "__main__":
    serve_forever(sys.argv[1:])
