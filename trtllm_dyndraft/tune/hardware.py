"""The host that a config is for: declared by name, or detected."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

GIB = 2**30

_GPU_MEMORY_GB = {
    "a10": 24,
    "a10g": 24,
    "b200": 180,
    "h100": 80,
    "h100 nvl": 94,
    "h200": 141,
    "l4": 24,
    "l40": 48,
    "l40s": 48,
}
"""Vendors' sizes. With 1 GB as 10**9 bytes, they never exceed a GPU's actual memory."""


@dataclass(frozen=True)
class Hardware:
    """Identical devices on one host: GPUs, or a CPU's NUMA nodes. None stands for unknown."""

    name: str
    count: int | None = None
    bytes_per_device: int | None = None

    @property
    def is_cpu(self) -> bool:
        return "cpu" in _split_words(self.name)

    def __str__(self) -> str:
        count = f"{self.count} x " if self.count else ""
        memory = (
            f"{self.bytes_per_device / GIB:.0f} GiB" if self.bytes_per_device else "memory unknown"
        )
        return f"{count}{self.name} ({memory})"


def parse_hardware(text: str) -> Hardware:
    """Parse `[COUNT x] NAME [SIZE GB]`. A GPU that is sold in several sizes needs SIZE."""
    match = re.fullmatch(r"\s*(?:(\d+)\s*x\s*)?(\S.*?)\s*", text, re.IGNORECASE | re.DOTALL)
    if match is None or (match[1] and not int(match[1])):
        raise ValueError(f"hardware {text!r}: write it as 8xH100, '4xA100 40GB' or '2xCPU 64GB'")
    name, count = " ".join(match[2].split()), int(match[1]) if match[1] else None
    if size := re.search(r"(?<![\w.,])(\d+(?:\.\d+)?)\s*G(i?)B\b", name, re.IGNORECASE):
        return Hardware(name, count, int(float(size[1]) * (GIB if size[2] else 10**9)))
    matches = [gpu for gpu in _GPU_MEMORY_GB if set(gpu.split()) <= _split_words(name)]
    return Hardware(name, count, _GPU_MEMORY_GB[max(matches, key=len)] * 10**9 if matches else None)


def detect_hardware(
    numa_directory: Path = Path("/sys/devices/system/node"), *, device: str | None = None
) -> Hardware:
    """Return this host's GPUs, or else its NUMA nodes with the free memory divided evenly."""
    import torch

    from trtllm_dyndraft.engine.kv_memory import get_free_host_bytes

    if device != "cpu" and (count := torch.cuda.device_count()):
        gpus = map(torch.cuda.get_device_properties, range(count))
        smallest = min(gpus, key=lambda gpu: gpu.total_memory)
        return Hardware(smallest.name, count, smallest.total_memory)
    count = len(list(numa_directory.glob("node[0-9]*"))) or 1
    return Hardware("CPU", count, get_free_host_bytes() // count)


def _split_words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower()))
