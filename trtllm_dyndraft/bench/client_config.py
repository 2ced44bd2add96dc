"""The options of the load generator, `bench serve`."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, field_validator

from trtllm_dyndraft.bench.arrivals import generate_arrival_times, scale_recorded_arrivals
from trtllm_dyndraft.bench.data.samples import Sample

if TYPE_CHECKING:
    from trtllm_dyndraft.bench.client import StreamedResponse

logger = logging.getLogger(__name__)


class ClientConfig(BaseModel):
    """The server's address, the arrival process and the SLA. Each field is a flag."""

    model_config = ConfigDict(extra="forbid")

    base_url: str = Field("http://127.0.0.1:8000", description="The server, with or without /v1.")
    model: str | None = Field(None, description="Default: the first that the server lists.")
    request_rate: float | None = Field(
        None, gt=0, description="Requests/s. Default: the data's arrival times, else all at once."
    )
    burstiness: float | None = Field(
        None, gt=0, allow_inf_nan=False, description="1 is Poisson, the default; less is burstier."
    )
    max_concurrency: int | None = Field(None, gt=0, description="Maximum requests in flight.")
    timeout: float = Field(600, gt=0, description="Connect and read timeout, in seconds.")
    max_ttft_ms: float | None = Field(None, gt=0, description="SLA: time to the first token.")
    max_tpot_ms: float | None = Field(None, gt=0, description="SLA: time per output token.")
    max_latency_ms: float | None = Field(None, gt=0, description="SLA: time to the last token.")

    @field_validator("base_url")
    @classmethod
    def _validate_base_url(cls, text: str) -> str:
        url = urlsplit(text)
        if url.scheme not in ("http", "https") or not url.hostname or url.username or url.query:
            raise ValueError(
                "expected http://HOST:PORT, without a query or credentials (use --api-key)"
            )
        return text.rstrip("/").removesuffix("/chat/completions").removesuffix("/completions")

    def get_url(self, route: str) -> str:
        return f"{self.base_url.removesuffix('/v1')}/v1/{route}"

    def count_within_sla(self, responses: Sequence[StreamedResponse]) -> int | None:
        """Count the responses whose TTFT, TPOT and latency meet the SLA, or None without one."""
        if not (self.max_ttft_ms or self.max_tpot_ms or self.max_latency_ms):
            return None
        return sum(
            response.ttft_ms <= (self.max_ttft_ms or math.inf)
            and (response.tpot_ms or 0) <= (self.max_tpot_ms or math.inf)
            and response.latency_ms <= (self.max_latency_ms or math.inf)
            for response in responses
        )

    def get_arrival_times(self, samples: Sequence[Sample], seed: int) -> list[float]:
        is_recorded = samples[0].arrival_s is not None
        if self.burstiness and (is_recorded or not self.request_rate):
            logger.warning(
                "--burstiness applies only to --request-rate on data without arrival times"
            )
        if is_recorded:
            return scale_recorded_arrivals(samples, self.request_rate)
        return generate_arrival_times(len(samples), self.request_rate, self.burstiness or 1, seed)
