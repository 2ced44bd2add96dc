"""DeepSeek-V3 with its MTP head on TensorRT-LLM, on 8 GPUs. All ranks share auto's length."""

from trtllm_dyndraft import LLM, AutoDraftConfig, MTPDecodingConfig, SamplingParams


def main() -> None:
    speculative_config = MTPDecodingConfig(
        max_draft_len=3,
        draft_len_schedule="auto",
        auto_config=AutoDraftConfig(save_profile="deepseek-v3-profile.json"),
    )
    with LLM(
        "deepseek-ai/DeepSeek-V3",
        engine="trtllm",
        speculative_config=speculative_config,
        tensor_parallel_size=8,
        moe_expert_parallel_size=8,
        enable_attention_dp=True,
        max_batch_size=64,  # Per rank.
        cuda_graph_config={"max_batch_size": 64, "enable_padding": True},
        kv_cache_config={"free_gpu_memory_fraction": 0.7},
    ) as llm:
        prompts = [
            f"Write a Python function that prints {count} primes." for count in range(2, 258)
        ]
        results = llm.generate(prompts, SamplingParams(max_tokens=256))
    print(results[0].outputs[0].text)
    print(f"{results[0].avg_decoded_tokens_per_iter:.2f} tokens per step")


if __name__ == "__main__":  # MPI workers import this file.
    main()
