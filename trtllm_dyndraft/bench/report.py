"""The base class of stored results, and the records that they have in common."""

from __future__ import annotations

import json
import reprlib
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, FiniteFloat, ValidationError

import trtllm_dyndraft
from trtllm_dyndraft.bench.result_file import ResultFile
from trtllm_dyndraft.config.base import format_validation_error

if TYPE_CHECKING:
    from trtllm_dyndraft.llmapi.llm import LLM

FORMAT_VERSION = 1


class Environment(BaseModel):
    """The model, engine and hardware of a measurement."""

    model: str
    engine: str
    hardware: str
    weights: Literal["real", "random"]
    drafter: str | None
    acceptance: Literal["real", "synthetic"]

    @classmethod
    def from_llm(cls, llm: LLM) -> Environment:
        config, spec_config = llm.config, dict(llm.config.speculative_config or {})
        return cls(
            model=str(config.model),
            engine=llm.engine,
            hardware=llm.hardware,
            weights="random" if config.load_format == "dummy" else "real",
            drafter=spec_config.get("decoding_type"),
            acceptance="synthetic" if spec_config.get("synthetic_acceptance_rates") else "real",
        )

    def __str__(self) -> str:
        drafting = f"{self.drafter}, {self.acceptance} acceptance" if self.drafter else "no drafter"
        return (
            f"{Path(self.model).name}, {self.weights} weights; {drafting}; "
            f"{self.engine} engine on {self.hardware}"
        )


class LatencyStats(BaseModel):
    """Summary statistics of a set of latencies."""

    mean: float
    median: float
    p90: float
    p99: float

    @classmethod
    def from_values(cls, values: Iterable[float]) -> LatencyStats | None:
        if not (values := list(values)):
            return None
        median, p90, p99 = np.percentile(values, [50, 90, 99])
        return cls(mean=np.mean(values), median=median, p90=p90, p99=p99)


class StartupCost(BaseModel):
    """The time and GPU memory used to load an engine, or to warm it up for another policy."""

    seconds: FiniteFloat = 0.0
    gpu_gib: FiniteFloat = 0.0

    @classmethod
    @contextmanager
    def measure(cls) -> Iterator[StartupCost]:
        """Yield an instance whose fields are set when the block exits."""
        cost, start_time, start_bytes = cls(), time.perf_counter(), _get_used_gpu_bytes()
        yield cost
        cost.seconds = time.perf_counter() - start_time
        cost.gpu_gib = (_get_used_gpu_bytes() - start_bytes) / 2**30


def _get_used_gpu_bytes() -> int:
    """Return 0 if CUDA is not initialized: the query would create a context, which uses memory."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return 0
    free, total = torch.cuda.mem_get_info()
    return total - free


class Report(BaseModel):
    """The results of one benchmark."""

    format_version: int = FORMAT_VERSION
    package_version: str = trtllm_dyndraft.__version__
    partial_reason: str | None = None
    """Why the result is partial. None means that it is complete."""

    def print_summary(self) -> None:
        raise NotImplementedError

    def mark_partial(self, reason: str) -> Self:
        """Return a shallow copy that is marked partial."""
        return self.model_copy(update={"partial_reason": reason})

    def to_json(self) -> str:
        return self.model_dump_json() + "\n"

    def save(self, path: ResultFile | Path | str | None) -> Path | None:
        """Write the result atomically, and return the file that holds it.

        A partial result never replaces an existing file: see `ResultFile`.
        """
        if path is None:
            return None
        file = path if isinstance(path, ResultFile) else ResultFile(path)
        self.partial_reason = self.partial_reason or self._find_partial_reason(file.path)
        return file.save(self.to_json(), self.partial_reason)

    def _find_partial_reason(self, path: Path) -> str | None:
        """Return why the result of a finished benchmark must not replace `path`, if it must not."""
        return None

    @classmethod
    def load(cls, path: Path | str) -> Self:
        return load_report(path, [cls])


def read_json(path: Path | str) -> Any:
    """Parse a JSON file. Raise ValueError, with one line that names the file, if it is invalid."""
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON, or is truncated: {error}") from None
    except RecursionError:
        raise ValueError(f"{path} is not a result file: its JSON is nested too deeply") from None


def load_report[R: Report](path: Path | str, report_types: Sequence[type[R]]) -> R:
    """Load a result file as the one of `report_types` that has its `kind`."""
    content = read_json(path)
    if not isinstance(content, dict) or "format_version" not in content:
        raise ValueError(f"{path} is not a result file: it has no format_version")
    if (version := content["format_version"]) != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {reprlib.repr(version)}, "
            f"and this release reads {FORMAT_VERSION}"
        )
    kinds = [report_type.model_fields["kind"].default for report_type in report_types]
    kind = content.get("kind")
    if kind not in kinds and len(kinds) > 1:
        raise ValueError(f"{path} has kind {reprlib.repr(kind)}, expected {', '.join(kinds)}")
    try:
        report_type = report_types[kinds.index(kind) if kind in kinds else 0]
        return report_type.model_validate(content, context={"is_stored": True})
    except ValidationError as error:
        cause = " ".join(format_validation_error(error).split())
        raise ValueError(f"{path} is not a valid result file for this command ({cause})") from None
