"""Iteration stats from the workers: a line of JSON per step, and a summary in the log."""

from __future__ import annotations

import fcntl
import json
import logging
import os
import tempfile
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trtllm_dyndraft.core.stats import build_iteration_stats
from trtllm_dyndraft.trtllm.steps import StepOutcome

logger = logging.getLogger(__name__)

SUMMARY_INTERVAL_S = 10.0
_PIPE_BYTES = 1 << 20
_POLL_INTERVAL_S = 0.02


class StatsWriter:
    """Runs in a worker. It neither blocks the executor nor raises."""

    def __init__(self, paths: Iterable[Path], rank: int, log: Callable[[str], None]) -> None:
        self._rank, self._log = rank, log
        self._descriptors: list[int] = []
        for path in paths:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
                self._descriptors.append(os.open(path, flags, 0o666))
            except OSError as error:
                logger.warning("Rank %d reports no stats: %s", rank, error)
        self._step_counts: Counter[int] = Counter()
        self._totals: Counter[str] = Counter()
        self._last_summary_time = time.perf_counter()

    def write_step(self, outcome: StepOutcome, num_active: int, num_queued: int) -> None:
        now = time.perf_counter()
        if self._descriptors:
            self._write_line(
                outcome, timestamp=now, numActiveRequests=num_active, numQueuedRequests=num_queued
            )
        self._step_counts[outcome.choice.draft_len] += 1
        self._totals.update(
            drafting=len(outcome.num_drafted),
            accepted=int(outcome.num_accepted.sum()),
            eager=int(not outcome.used_graph and not outcome.load.num_prefill_tokens),
        )
        if now - self._last_summary_time >= SUMMARY_INTERVAL_S:
            self._log_summary()

    def close(self) -> None:
        self._log_summary()
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _write_line(self, outcome: StepOutcome, **fields: float) -> None:
        stats = {
            "iter": outcome.index,
            "rank": self._rank,
            **fields,
            **build_iteration_stats(outcome),
            "iterLatencyMS": outcome.latency_ms,
            "numEmittedTokens": outcome.num_emitted,
            "usedCudaGraph": outcome.used_graph,
        }
        line = f"{json.dumps(stats)}\n".encode()
        for descriptor in self._descriptors:
            with suppress(OSError):  # A full pipe or disk drops the line.
                os.write(descriptor, line)

    def _log_summary(self) -> None:
        if num_drafting := self._totals["drafting"]:
            step_counts = dict(sorted(self._step_counts.items()))
            self._log(
                f"trtllm_dyndraft: steps by draft length {step_counts}, "
                f"acceptance length {1 + self._totals['accepted'] / num_drafting:.2f}, "
                f"{self._totals['eager']} decoding steps without a CUDA graph"
            )
        self._step_counts.clear()
        self._totals.clear()
        self._last_summary_time = time.perf_counter()


class StatsPipe:
    """Runs in the user's process. It reads a named pipe into a bounded history."""

    def __init__(self, max_iterations: int) -> None:
        self._directory = tempfile.TemporaryDirectory(prefix="trtllm-dyndraft-")
        self.path = Path(self._directory.name, "stats")
        os.mkfifo(self.path)
        self._descriptor = os.open(self.path, os.O_RDWR | os.O_NONBLOCK)
        with suppress(OSError, AttributeError):  # Only Linux lets a pipe grow, within a quota.
            fcntl.fcntl(self._descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._lines: deque[bytes] = deque(maxlen=max_iterations)
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._poll_pipe, daemon=True)
        self._thread.start()

    def pop_stats(self) -> list[dict[str, Any]]:
        """Return the iterations since the last call. A step is written before its response."""
        with self._lock:
            self._read_pipe()
            history = [json.loads(line) for line in self._lines]
            self._lines.clear()
        for stats in history:
            if goodputs := stats["predictedGoodput"]:
                stats["predictedGoodput"] = {int(key): value for key, value in goodputs.items()}
        return history

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._directory.cleanup()

    def _poll_pipe(self) -> None:
        while not self._closing.wait(_POLL_INTERVAL_S):
            with self._lock:
                self._read_pipe()
        with self._lock:
            self._read_pipe()
            os.close(self._descriptor)
            self._descriptor = -1

    def _read_pipe(self) -> None:
        # Writes of one line are atomic, and one read empties the pipe.
        if self._descriptor >= 0:
            with suppress(BlockingIOError):
                self._lines.extend(os.read(self._descriptor, _PIPE_BYTES).splitlines())
