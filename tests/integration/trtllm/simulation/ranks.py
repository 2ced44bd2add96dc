"""Ranks as processes: a replacement for MPI's process pool and communicator."""

import os
import pickle
import queue
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Client, Listener
from pathlib import Path
from types import SimpleNamespace

from tests.integration.trtllm.simulation.fork_server import Process

TIMEOUT_S = 120


class World:
    """This process's rank, and its point-to-point messages to the other ranks."""

    def __init__(self):
        self.rank, self.size = 0, 1
        self.now = 0.0
        """The simulated host time. A message never arrives before it was sent."""
        self.num_extension_calls = 0
        """The collectives that trtllm_dyndraft called on this rank."""
        self._connections, self._queues = {}, {}

    def connect(self, rank, size, directory):
        self.rank, self.size = rank, size
        with Listener(f"{directory}/{rank}", backlog=size) as listener:
            for peer in range(rank):
                while peer not in self._connections:
                    with suppress(FileNotFoundError, ConnectionRefusedError):
                        self._connections[peer] = Client(f"{directory}/{peer}")
                    time.sleep(0.002)
                self._connections[peer].send(rank)
            for _ in range(rank + 1, size):
                connection = listener.accept()
                self._connections[connection.recv()] = connection
        for peer in self._connections:
            threading.Thread(target=self._receive_forever, args=(peer,), daemon=True).start()

    def send(self, value, peer, tag):
        self._connections[peer].send((tag, self.now, value))

    def receive(self, peer, tag):
        try:
            sent_at, value = self._get_queue(peer, tag).get(timeout=TIMEOUT_S)
        except queue.Empty:
            raise RuntimeError(f"deadlock: rank {peer} sent no message with tag {tag}") from None
        self.now = max(self.now, sent_at)
        return value

    def allgather(self, name, value, group=None):
        """Return each rank's `value`. Raise if ranks are in collectives of different `name`s."""
        group = tuple(group or range(self.size))
        for peer in group:
            if peer != self.rank:
                self.send((name, value), peer, group)
        messages = [(name, value) if p == self.rank else self.receive(p, group) for p in group]
        names, values = zip(*messages, strict=True)
        if len(set(names)) > 1:
            raise RuntimeError(f"deadlock: the ranks are in different collectives: {names}")
        return list(values)

    def _get_queue(self, peer, tag):
        return self._queues.setdefault((peer, tag), queue.SimpleQueue())

    def _receive_forever(self, peer):
        with suppress(EOFError, ConnectionError):
            while True:
                tag, *message = self._connections[peer].recv()
                self._get_queue(peer, tag).put(message)


WORLD = World()


class Collectives:
    """The methods of TensorRT-LLM's `Distributed`, for a subclass that has `self.mapping`."""

    local_world_size = property(lambda self: WORLD.size)

    def barrier(self):
        WORLD.allgather("barrier", None)

    def allgather(self, obj):
        return WORLD.allgather("allgather", obj)

    def broadcast(self, obj, root=0):
        return self._gather_group("broadcast", obj, None)[root]

    def allreduce(self, obj, op=None):
        reduce = {"MIN": min, "MAX": max}.get(getattr(op, "name", None), sum)
        return reduce(WORLD.allgather("allreduce", obj))

    def tp_allgather(self, obj):
        return self._gather_group("tp_allgather", obj, self.mapping.tp_group)

    def tp_gather(self, obj, root=0):
        return self._gather_group("tp_gather", obj, self.mapping.tp_group)

    def tp_broadcast(self, obj, root=0):
        return self._gather_group("tp_broadcast", obj, self.mapping.tp_group)[root]

    def pp_allgather(self, obj):
        return self._gather_group("pp_allgather", obj, self.mapping.pp_group)

    def pp_broadcast(self, obj, root=0):
        return self._gather_group("pp_broadcast", obj, self.mapping.pp_group)[root]

    def send_object(self, obj, dest, tag=0):
        WORLD.send(obj, dest, int(tag))

    def isend_object(self, obj, dest, tag=0):
        self.send_object(obj, dest, tag)
        return SimpleNamespace(wait=lambda: None)

    def recv_object(self, src, tag=0):
        return WORLD.receive(src, int(tag))

    def _gather_group(self, name, value, group):
        caller = sys._getframe(2).f_globals["__name__"]
        WORLD.num_extension_calls += caller.startswith("trtllm_dyndraft")
        return WORLD.allgather(name, value, group)


class RankPool(ThreadPoolExecutor):
    """Runs the n-th submitted call as rank n. As under mpirun, ranks lack `TRTLLM_DYNDRAFT*`."""

    def __init__(self, max_workers, **mpi_options):
        super().__init__(max_workers)
        self._directory, self._ranks = tempfile.TemporaryDirectory(), iter(range(max_workers))

    def submit(self, function, *args, **kwargs):
        rank, directory = next(self._ranks), self._directory.name
        Path(directory, f"{rank}.pickle").write_bytes(pickle.dumps((function, args, kwargs)))
        env = {key: value for key, value in os.environ.items() if "DYNDRAFT" not in key}
        logs = [Path(f"/proc/self/fd/{descriptor}").readlink() for descriptor in (1, 2)]
        process = Process(
            [f"{__package__}.rank_main", rank, self._max_workers, directory], env, Path.cwd(), *logs
        )

        def wait_for_exit():
            if status := process.wait():
                raise RuntimeError(f"rank {rank} exited with status {status}")

        return super().submit(wait_for_exit)
