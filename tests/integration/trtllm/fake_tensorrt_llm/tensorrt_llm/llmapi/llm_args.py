"""Strict configs, with upstream's defaults and its rules for a schedule."""

from typing import Annotated, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PrivateAttr, model_validator

from tensorrt_llm._torch.speculative.interface import SpeculativeDecodingMode as Mode


class StrictBaseModel(BaseModel):
    model_config = ConfigDict(extra="forbid")


class CudaGraphConfig(StrictBaseModel):
    batch_sizes: list[int] | None = None
    max_batch_size: int = 0
    enable_padding: bool = False

    @model_validator(mode="after")
    def generate_batch_sizes(self):
        if not self.batch_sizes:
            largest = self.max_batch_size or 128
            sizes = (
                [1, 2, 4, *range(8, 129, 8)] if self.enable_padding else [*range(1, 33), 64, 128]
            )
            self.batch_sizes = [size for size in sizes if size < largest] + [largest]
        self.max_batch_size = max(self.batch_sizes)
        return self


class KvCacheConfig(StrictBaseModel):
    enable_block_reuse: bool = True
    free_gpu_memory_fraction: float = 0.9
    dtype: str = "auto"
    max_tokens: int | None = None
    use_kv_cache_manager_v2: bool = False


class DecodingBaseConfig(StrictBaseModel):
    max_draft_len: int | None = None
    max_total_draft_tokens: int | None = None
    speculative_model: str | None = Field(
        None, validation_alias=AliasChoices("speculative_model", "speculative_model_dir")
    )
    max_concurrency: int | None = None
    draft_len_schedule: dict[int, int] | None = None
    acceptance_rate_window_size: int | None = None
    acceptance_rate_threshold: float | None = None
    use_rejection_sampling: bool = False
    _translated_from_max_concurrency: bool = PrivateAttr(False)

    @model_validator(mode="after")
    def validate_schedule(self):
        if self.draft_len_schedule is not None:
            self.draft_len_schedule = dict(sorted(self.draft_len_schedule.items()))
            lengths = list(self.draft_len_schedule.values())
            if not lengths[0] == max(lengths) == (self.max_draft_len or lengths[0]):
                raise ValueError("the smallest key must map to max_draft_len, and none exceed it")
            if self.max_concurrency and not self._translated_from_max_concurrency:
                raise ValueError("max_concurrency and draft_len_schedule are mutually exclusive")
        elif self.max_concurrency and self.spec_dec_mode.support_dynamic_draft_len():
            self.draft_len_schedule = {self.max_concurrency: self.max_draft_len}
            self._translated_from_max_concurrency = True
        return self

    def get_runtime_tokens_per_gen_step(self, runtime_draft_len):
        is_pard = self.spec_dec_mode == Mode.PARD
        return max(2 * runtime_draft_len, 1) if is_pard else runtime_draft_len + 1


class EagleDecodingConfig(DecodingBaseConfig):
    decoding_type: Literal["Eagle"] = "Eagle"
    use_dynamic_tree: bool = False
    dynamic_tree_max_topK: int | None = None
    eagle_choices: list[list[int]] | None = None

    @property
    def spec_dec_mode(self):
        return Mode.EAGLE3_ONE_MODEL


class Eagle3DecodingConfig(EagleDecodingConfig):
    decoding_type: Literal["Eagle3"] = "Eagle3"
    sa_config: dict | None = None


class MTPDecodingConfig(DecodingBaseConfig):
    decoding_type: Literal["MTP"] = "MTP"
    max_draft_len: int | None = Field(
        None, validation_alias=AliasChoices("max_draft_len", "num_nextn_predict_layers")
    )
    use_mtp_vanilla: bool = False
    _num_heads: int = PrivateAttr(1)

    @property
    def spec_dec_mode(self):
        return Mode.MTP if self.use_mtp_vanilla or self._num_heads > 1 else Mode.MTP_EAGLE_ONE_MODEL


class OtherDecodingConfig(DecodingBaseConfig):
    decoding_type: Literal["Draft_Target", "NGram", "SA", "PARD", "DFlash", "DSpark"]

    @property
    def spec_dec_mode(self):
        return Mode[self.decoding_type.upper().replace("TARGET", "TARGET_ONE_MODEL")]


SpeculativeConfig = Annotated[
    EagleDecodingConfig | Eagle3DecodingConfig | MTPDecodingConfig | OtherDecodingConfig,
    Field(discriminator="decoding_type"),
]


class TorchLlmArgs(StrictBaseModel):
    model: str
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    context_parallel_size: int = 1
    moe_expert_parallel_size: int | None = None
    enable_attention_dp: bool = False
    enable_chunked_prefill: bool = False
    enable_iter_perf_stats: bool = False
    cache_transceiver_config: dict | None = None
    guided_decoding_backend: str | None = None
    disable_overlap_scheduler: bool = False
    max_batch_size: int = 2048
    max_num_tokens: int = 8192
    max_seq_len: int | None = None
    env_overrides: dict[str, str] | None = None
    kv_cache_config: KvCacheConfig = Field(default_factory=KvCacheConfig)
    cuda_graph_config: CudaGraphConfig | None = Field(default_factory=CudaGraphConfig)
    speculative_config: SpeculativeConfig | None = None

    @model_validator(mode="after")
    def validate_speculative_config(self):
        if type(self.speculative_config) is EagleDecodingConfig:
            fields = self.speculative_config.model_dump(exclude={"decoding_type"})
            self.speculative_config = Eagle3DecodingConfig(**fields)
        schedule = self.speculative_config and self.speculative_config.draft_len_schedule
        if schedule and (graphs := self.cuda_graph_config):
            graphs.enable_padding = True
            keys = [key for key in schedule if key <= graphs.max_batch_size]
            graphs.batch_sizes = sorted({*graphs.batch_sizes, *keys})
        return self
