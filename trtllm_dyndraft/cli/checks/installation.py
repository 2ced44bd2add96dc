"""Checks what is installed: the engines, their versions and each hook point."""

from __future__ import annotations

import platform
import site
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Literal

from trtllm_dyndraft.cli.checks.result import CheckResult
from trtllm_dyndraft.trtllm import versions


def check_installation(engine: str) -> Iterator[CheckResult]:
    from trtllm_dyndraft import __version__

    yield CheckResult(
        "ok", "trtllm_dyndraft", f"{__version__} on Python {platform.python_version()}"
    )
    yield CheckResult("ok", "engine in use", engine)
    yield (
        _check_embedded()
        if engine == "embedded"
        else CheckResult("ok", "embedded engine", _format_versions())
    )
    error_status: Literal["note", "FAIL"] = "FAIL" if engine == "trtllm" else "note"
    try:
        yield CheckResult(
            "ok", "trtllm engine", f"TensorRT-LLM {versions.require_supported_version()}"
        )
    except versions.UnsupportedError as error:
        yield CheckResult(error_status, "trtllm engine", str(error))
        return

    from trtllm_dyndraft.trtllm import hooks, layout

    try:
        for name, message in layout.check_names(hooks.REQUIRED_NAMES):
            yield CheckResult(error_status if message else "ok", name, message or "found")
        for consequence, names in layout.OPTIONAL_NAMES.items():
            for name, message in layout.check_names(names):
                detail = f"{message}: {consequence}" if message else "found"
                yield CheckResult("note" if message else "ok", name, detail)
    except (ImportError, OSError) as error:
        yield CheckResult(
            error_status, "trtllm engine", f"TensorRT-LLM cannot be imported: {error}"
        )
    directories = [*site.getsitepackages(), site.getusersitepackages()]
    if any(Path(directory, "trtllm_dyndraft.pth").exists() for directory in directories):
        yield CheckResult("ok", "start-up hook", "TRTLLM_DYNDRAFT=auto works for unchanged scripts")
    else:
        yield CheckResult(
            "note", "start-up hook", "missing: TRTLLM_DYNDRAFT needs `pip install` without -e"
        )


def _format_versions() -> str:
    return ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformers"))


def _check_embedded() -> CheckResult:
    import torch

    if not torch.cuda.is_available():
        return CheckResult("ok", "embedded engine", f"{_format_versions()}, on the CPU")
    try:
        kernels = f"triton {metadata.version('triton')}"
    except metadata.PackageNotFoundError:
        return CheckResult("FAIL", "embedded engine", "its CUDA kernels need triton: install it")
    return CheckResult(
        "ok",
        "embedded engine",
        f"{_format_versions()}, {kernels}, on {torch.cuda.get_device_name()}",
    )
