"""Reads request bodies, within a timeout and a memory limit that all connections share."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from starlette.requests import Request

from trtllm_dyndraft.serve.errors import ApiError
from trtllm_dyndraft.serve.settings import ServerSettings

SMALL_BODY_BYTES = 2**16
"""A body up to this size is exempt from `max_buffered_bytes`, so large ones cannot block it."""
MIN_BYTES_PER_S = 2**14
"""After the first `read_timeout_s`, a body must arrive at this average rate."""


@dataclass(eq=False, slots=True)
class Upload:
    """One request's body, from its first byte until its prompts are tokenised."""

    parts: list[bytes] = field(default_factory=list)
    num_bytes: int = 0
    timeout: asyncio.Timeout | None = None
    """Set while the body is incomplete."""
    is_evicted: bool = False


class UploadBuffer:
    """At `max_buffered_bytes`, the oldest incomplete upload is evicted, not the newest request."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._capacity = max(settings.max_buffered_bytes, settings.max_body_bytes)
        self._reserved_bytes: dict[Upload, int] = {}  # oldest first
        self._total_bytes = 0

    @contextlib.contextmanager
    def open_upload(self) -> Iterator[Upload]:
        upload = Upload()
        try:
            yield upload
        finally:
            self.release_upload(upload)

    def release_upload(self, upload: Upload) -> None:
        upload.parts.clear()
        self._total_bytes -= self._reserved_bytes.pop(upload, 0)

    async def read_body(self, upload: Upload, request: Request) -> bytes:
        """Return the body. Its size stays reserved until `release_upload`."""
        self._check_size(int(request.headers.get("content-length", 0)))
        loop, timeout_s = asyncio.get_running_loop(), self._settings.read_timeout_s
        start_s = loop.time()
        try:
            async with asyncio.timeout(timeout_s) as upload.timeout:
                async for part in request.stream():
                    self._append_part(upload, part)
                    progress_s = min(loop.time(), start_s + upload.num_bytes / MIN_BYTES_PER_S)
                    upload.timeout.reschedule(progress_s + timeout_s)
        except TimeoutError:
            self._check_not_evicted(upload)
            raise ApiError(
                f"the body timed out after {upload.num_bytes} bytes (read_timeout_s={timeout_s})",
                status=408,
            ) from None
        finally:
            upload.timeout = None
        body = b"".join(upload.parts)
        upload.parts.clear()
        return body

    def _append_part(self, upload: Upload, part: bytes) -> None:
        upload.num_bytes += len(part)
        self._check_size(upload.num_bytes)
        self._check_not_evicted(upload)
        upload.parts.append(part)
        if upload.num_bytes <= SMALL_BODY_BYTES:
            return
        self._total_bytes += upload.num_bytes - self._reserved_bytes.get(upload, 0)
        self._reserved_bytes[upload] = upload.num_bytes
        while self._total_bytes > self._capacity:
            self._evict_oldest_upload()
        self._check_not_evicted(upload)

    def _evict_oldest_upload(self) -> None:
        for upload in self._reserved_bytes:
            if upload.timeout is not None:
                upload.is_evicted = True
                if not upload.timeout.expired():
                    upload.timeout.reschedule(0)
                self.release_upload(upload)
                return

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > (limit := self._settings.max_body_bytes):
            raise ApiError(f"the body is larger than the limit of {limit} bytes", status=413)

    def _check_not_evicted(self, upload: Upload) -> None:
        if upload.is_evicted:
            raise ApiError(
                f"request bodies exceed max_buffered_bytes={self._capacity}: retry later",
                status=429,
            )
