"""Device selection, identification and timing."""

from __future__ import annotations

import platform
import time
from typing import Any

import torch


def init_device(name: str | None) -> torch.device:
    """Return the device `name`, by default CUDA if available, and make it this thread's device."""
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise ValueError(f"device={name!r}, but torch finds no CUDA device")
        device = torch.device("cuda", device.index or 0)
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
    return device


def get_hardware_label(device: torch.device) -> str:
    """Return the device description that profiles and benchmark results store."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name} CPU, {torch.get_num_threads()} threads"


class DeviceTimer:
    """Times the work queued between its creation and `stop`, on the device's clock."""

    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        self._start = self._end = self._record_timestamp()

    def stop(self) -> None:
        self._end = self._record_timestamp()

    def wait_elapsed_ms(self) -> float:
        """Block until the timed work has finished, and return its duration."""
        if not self._is_cuda:
            return 1000 * (self._end - self._start)
        self._end.synchronize()
        return self._start.elapsed_time(self._end)

    def _record_timestamp(self) -> Any:
        if not self._is_cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
