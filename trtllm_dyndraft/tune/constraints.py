"""The operator's description of the workload, the SLA and the hardware."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

MAX_CONCURRENCY = 1_000_000
MAX_LEN = 2**31


class TuningConstraints(BaseModel):
    """Each field is a flag of `tune`, and all are optional."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    input_len: int | None = Field(
        None,
        gt=0,
        le=MAX_LEN,
        description="Mean prompt tokens. Default: those of the measured prompts.",
    )
    output_len: int | None = Field(
        None,
        gt=0,
        le=MAX_LEN,
        description="Mean output tokens. Default: those of the measured outputs.",
    )
    concurrency: int | None = Field(
        None, gt=0, le=MAX_CONCURRENCY, description="Maximum requests in flight."
    )
    max_ttft_ms: float | None = Field(None, gt=0, description="SLA: time to the first token.")
    max_tpot_ms: float | None = Field(None, gt=0, description="SLA: time per later token.")
    target_qps: float | None = Field(
        None, gt=0, description="Requests per second, over all replicas."
    )
    hardware: str | None = Field(
        None,
        description="One host, as in 8xH100, '4xA100 40GB' or '2xCPU 64GB' (NUMA nodes). "
        "Default: the profile's, else this host.",
    )
    server: Literal["trtllm", "vllm"] = Field(
        "trtllm", description="The server to write a config for."
    )
    allow_off: bool = Field(
        False,
        description="Let TensorRT-LLM's schedule reach length 0, after which its drafts are poor.",
    )

    @property
    def min_draft_len(self) -> int:
        return 0 if self.allow_off or self.server == "vllm" else 1
