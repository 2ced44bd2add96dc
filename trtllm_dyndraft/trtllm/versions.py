"""Which TensorRT-LLM is installed, and whether it is supported. Nothing here imports it."""

from __future__ import annotations

from importlib import metadata

from packaging.version import Version

MIN_RELEASE = (1, 3)
"""The first release whose one-model speculation reads a schedule. Its release candidates count."""


class UnsupportedError(ValueError):
    """The installed TensorRT-LLM, or a setting given to it, is not supported."""


def get_installed_version() -> str | None:
    try:
        return metadata.version("tensorrt_llm")
    except metadata.PackageNotFoundError:
        return None


def get_supported_version() -> str | None:
    """Return the installed version if it is new enough, or None."""
    version = get_installed_version()
    return version if version and Version(version).release >= MIN_RELEASE else None


def require_supported_version() -> str:
    """Return the installed version, or raise `UnsupportedError`."""
    if version := get_supported_version():
        return version
    installed = get_installed_version()
    cause = (
        f"TensorRT-LLM {installed} ignores draft-length schedules in one-model speculation"
        if installed
        else "TensorRT-LLM is not installed"
    )
    raise UnsupportedError(
        f"{cause}: install tensorrt_llm 1.3 or later, or use the embedded engine "
        '(engine="embedded")'
    )
