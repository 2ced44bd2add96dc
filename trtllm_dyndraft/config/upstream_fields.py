"""Every public field of TensorRT-LLM's LLM API, and its status on the embedded engine.

The table covers 1.3.0rc17 to rc24, and a few later keys. With `engine="trtllm"` all pass through.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class UpstreamField:
    status: Literal["supported", "ignored", "unsupported"]
    """An ignored field cannot change the generated tokens: it tunes speed or diagnostics."""
    neutral_values: tuple[Any, ...] = ()
    """Values of an unsupported field that leave its feature off. Upstream's default is first."""
    neutral_if_equal_to: str | None = None
    """Another field whose value is neutral for this one."""
    alternative: str | None = None
    """Our setting for the same purpose."""


type FieldTable = Mapping[str, UpstreamField]


def _mark_supported(names: str) -> dict[str, UpstreamField]:
    return dict.fromkeys(names.split(), UpstreamField("supported"))


def _mark_ignored(names: str) -> dict[str, UpstreamField]:
    return dict.fromkeys(names.split(), UpstreamField("ignored"))


def _mark_unsupported(
    names: str, *neutral_values: Any, alternative: str | None = None
) -> dict[str, UpstreamField]:
    field = UpstreamField("unsupported", neutral_values, alternative=alternative)
    return dict.fromkeys(names.split(), field)


LLM_ARGUMENTS: FieldTable = {
    **_mark_supported("""
        cuda_graph_config disable_overlap_scheduler dtype enable_chunked_prefill
        enable_iter_perf_stats iter_stats_max_iterations kv_cache_config load_format max_batch_size
        max_num_tokens max_seq_len model revision skip_tokenizer_init speculative_config tokenizer
        tokenizer_revision
    """),
    **_mark_ignored("""
        allreduce_strategy attention_dp_config attn_backend batch_wait_max_tokens_ratio
        batch_wait_timeout_iters batch_wait_timeout_ms disable_flashinfer_sampling
        disable_mm_encoder enable_autotuner enable_early_first_token_response enable_energy_metrics
        enable_iter_req_stats enable_layerwise_nvtx_marker enable_lm_head_tp_in_adp
        enable_low_latency_host_dispatch enable_min_latency enable_speculative_beam_history_d2h
        encoder_max_batch_size encoder_max_num_tokens garbage_collection_gen0_threshold gms_config
        gpus_per_node guided_decoding_backend layer_wise_benchmarks_config max_input_len
        max_stats_len moe_config multimodal_config mx_config num_postprocess_workers
        num_serve_frontends nvfp4_gemm_config
        peft_cache_config perf_metrics_max_requests postprocess_tokenizer_dir print_iter_log
        prometheus_metrics_config ray_worker_nsight_options reorder_policy_config
        request_stats_max_iterations return_perf_metrics sampler_force_async_worker sampler_type
        scheduler_config stream_interval telemetry_config torch_compile_config
        use_cute_dsl_bf16_bmm use_cute_dsl_bf16_gemm use_cute_dsl_blockscaling_bmm
        use_cute_dsl_blockscaling_mm
    """),
    **_mark_unsupported(
        """
        _mpi_session batched_logits_processor cache_transceiver_config checkpoint_loader
        custom_tokenizer decoding_config dwdp_config executor_cls
        kv_cache_compression_config kv_connector_config lora_config mpi_session orchestrator_type
        otlp_traces_endpoint perf_metrics_output_dir post_processor_hook pp_partition quant_config
        ray_placement_config ray_worker_extension_cls reasoning_parser sleep_config
        sparse_attention_config video_pruning_rate
        """,
        None,
    ),
    **_mark_unsupported(
        """
        enable_attention_dp enable_lora enable_resource_governor encode_only
        force_dynamic_quantization gather_generation_logits mm_encoder_only
        """,
        False,
    ),
    **_mark_unsupported("context_parallel_size pipeline_parallel_size tensor_parallel_size", 1),
    **_mark_unsupported(
        "moe_cluster_parallel_size moe_expert_parallel_size moe_tensor_parallel_size", None, 1, -1
    ),
    **_mark_unsupported("cp_config env_overrides model_kwargs", None, {}),
    **_mark_unsupported("backend", "pytorch", None),
    **_mark_unsupported("checkpoint_format", None, "HF"),
    **_mark_unsupported("generation_config", "trtllm"),
    **_mark_unsupported("max_beam_width", 1, None),
    **_mark_unsupported("tokenizer_mode", "auto"),
    # The embedded engine runs no code from a checkpoint, so the permission is never needed.
    **_mark_unsupported("trust_remote_code", False, True),
}

CUDA_GRAPH_CONFIG: FieldTable = {
    **_mark_supported("batch_sizes enable_padding max_batch_size"),
    **_mark_unsupported("mode", "decode"),
    **_mark_unsupported("num_tokens seq_lens", None),
    **_mark_unsupported("max_num_token max_seq_len", 0),
}

KV_CACHE_CONFIG: FieldTable = {
    **_mark_supported("""
        enable_block_reuse free_gpu_memory_fraction max_gpu_total_bytes max_tokens tokens_per_block
    """),
    **_mark_ignored("""
        attention_dp_events_gather_period_ms avg_seq_len block_reuse_config copy_on_partial_reuse
        cross_kv_cache_fraction disk_cache_path disk_cache_size disk_prefetch_num_reqs
        enable_kv_pool_rebalance enable_partial_reuse enable_swa_scratch_reuse
        event_buffer_max_size fp8_context_mla_kv_len_cap host_cache_size iteration_stats_interval
        kv_cache_event_hash_algo mamba_ssm_cache_dtype mamba_ssm_philox_rounds
        mamba_ssm_stochastic_rounding mamba_state_cache_interval mamba_state_config
        max_util_for_resume onboard_blocks pool_ratio secondary_offload_min_priority
        use_kv_cache_manager_v2 use_uvm
    """),
    **_mark_unsupported("dtype", "auto"),
    **_mark_unsupported("max_attention_window", None),
    **_mark_unsupported("sink_token_length", None, 0),
}

DECODING_TYPES: FieldTable = {
    **_mark_supported("DFlash DSpark Draft_Target Eagle Eagle3 MTP NGram"),
    **_mark_unsupported("Lookahead Medusa PARD SaveState User_Provided"),
    **_mark_unsupported("AUTO SA", alternative='decoding_type="NGram"'),
}

AUTO_SCHEDULE = 'draft_len_schedule="auto"'

SPECULATIVE_CONFIG: FieldTable = {
    **_mark_supported("""
        block_size decoding_type draft_len_schedule eagle3_layers_to_capture is_public_pool
        is_use_oldest load_format markov_head_type markov_rank mask_token_id max_concurrency
        max_draft_len max_matching_ngram_size max_total_draft_tokens num_nextn_predict_layers
        speculative_model speculative_model_dir target_layer_ids use_mtp_vanilla
        use_rejection_sampling
    """),
    **_mark_ignored("""
        advanced_sampling_mode allow_advanced_sampling dynamic_tree_max_topK eagle3_one_model
        enable_penalty is_keep_all max_non_leaves_per_layer moe_backend mtp_eagle_one_model
        num_eagle_layers spec_dec_variant
    """),
    **_mark_unsupported(
        """
        acceptance_length_threshold acceptance_rate_threshold acceptance_rate_window_size
        acceptance_window
        """,
        None,
        0,
        alternative=AUTO_SCHEDULE,
    ),
    **_mark_unsupported(
        "use_dynamic_tree", False, None, alternative=f"auto_config.branches under {AUTO_SCHEDULE}"
    ),
    **_mark_unsupported(
        "eagle_choices", None, alternative=f"auto_config.branches under {AUTO_SCHEDULE}"
    ),
    **_mark_unsupported(
        "sa_config", None, alternative=f"auto_config.suffix_match under {AUTO_SCHEDULE}"
    ),
    **_mark_unsupported("begin_thinking_phase_token", 128798),
    **_mark_unsupported("eagle3_model_arch", "llama3"),
    **_mark_unsupported("end_thinking_phase_token", 128799),
    **_mark_unsupported("greedy_sampling", True, None),
    **_mark_unsupported("posterior_threshold", None),
    **_mark_unsupported("relaxed_delta", 0),
    **_mark_unsupported("relaxed_topk", 1),
    **_mark_unsupported("use_relaxed_acceptance_for_thinking", False),
}

SAMPLING_PARAMS: FieldTable = {
    **_mark_supported("""
        add_special_tokens detokenize end_id frequency_penalty guided_decoding ignore_eos
        include_stop_str_in_output logprobs logprobs_mode max_tokens min_p min_tokens n
        presence_penalty prompt_ignore_length prompt_logprobs repetition_penalty seed
        skip_special_tokens stop stop_token_ids temperature top_k top_p
    """),
    **_mark_ignored("pad_id return_perf_metrics"),
    "best_of": UpstreamField("unsupported", (None,), neutral_if_equal_to="n"),
    **_mark_unsupported(
        """
        beam_width_array lookahead_config top_p_reset_ids
        truncate_prompt_tokens
        """,
        None,
    ),
    **_mark_unsupported(
        """
        apply_batched_logits_processor logprobs_simple_format prompt_logprobs_simple_format
        return_context_logits return_encoder_output return_generation_logits use_beam_search
        """,
        False,
    ),
    **_mark_unsupported("exclude_input_from_output spaces_between_special_tokens", True),
    **_mark_unsupported("additional_model_outputs logits_processor", None, []),
    **_mark_unsupported("bad bad_token_ids embedding_bias", None, [], alternative="logit_bias"),
    **_mark_unsupported("beam_search_diversity_rate early_stopping length_penalty", None, 0, 1),
    **_mark_unsupported("no_repeat_ngram_size", None, 0),
    **_mark_unsupported("thinking_token_budget", None, -1),
    **_mark_unsupported("top_p_decay", None, 1),
    **_mark_unsupported("top_p_min", None, 1e-6),
}

GENERATE_KEYWORDS: FieldTable = {
    **_mark_supported("cache_salt inputs sampling_params streaming use_tqdm"),
    **_mark_ignored("""
        conversation_params kv_cache_retention_config priority scheduling_params trace_headers
    """),
    **_mark_unsupported(
        "_postproc_params disaggregated_params lora_request prompt_adapter_request", None
    ),
}

PROMPT_KEYS: FieldTable = {
    **_mark_supported("prompt prompt_token_ids"),
    **_mark_unsupported("mm_processor_kwargs multi_modal_data multi_modal_uuids", None, {}),
    **_mark_unsupported("multi_item_part_lens query query_token_ids", None),
}

# Reading an unsupported attribute gives its first neutral value, or an error if it has none.

LLM_ATTRIBUTES: FieldTable = {
    **_mark_supported("generate generate_async get_stats get_stats_async shutdown tokenizer"),
    **_mark_unsupported("args", alternative="config"),
    **_mark_unsupported("""
        disaggregated_params encode get_data_transceiver_state get_kv_cache_capacity
        get_kv_cache_events get_kv_cache_events_async llm_id preprocess
    """),
}

REQUEST_OUTPUT_ATTRIBUTES: FieldTable = {
    **_mark_supported("""
        abort aborted aresult avg_decoded_tokens_per_iter cached_tokens decoding_iter error finished
        id outputs prompt prompt_token_ids request_id result sampling_params
    """),
    **_mark_unsupported("context_logits disaggregated_params trace_headers", None),
    **_mark_unsupported("metrics_dict", {}),
    **_mark_unsupported("per_pos_accepted per_pos_drafted", alternative="LLM.get_stats()"),
    **_mark_unsupported("clear_logprob_params do_tracing record_stats"),
}

COMPLETION_OUTPUT_ATTRIBUTES: FieldTable = {
    **_mark_supported("""
        cumulative_logprob finish_reason index length logprobs logprobs_diff prompt_logprobs
        stop_reason text text_diff token_ids token_ids_diff
    """),
    **_mark_unsupported(
        """
        additional_context_outputs additional_generation_outputs disaggregated_params
        generation_logits request_perf_metrics
        """,
        None,
    ),
}
