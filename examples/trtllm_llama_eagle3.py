"""Llama-3.1-8B with an EAGLE-3 head on TensorRT-LLM, on one GPU. Auto picks the draft length."""

from collections import Counter

from trtllm_dyndraft import LLM, CudaGraphConfig, Eagle3DecodingConfig, SamplingParams


def main() -> None:
    speculative_config = Eagle3DecodingConfig(
        speculative_model="yuhuili/EAGLE3-LLaMA3.1-Instruct-8B",
        max_draft_len=4,
        draft_len_schedule="auto",
    )
    with LLM(
        "meta-llama/Llama-3.1-8B-Instruct",
        engine="trtllm",
        speculative_config=speculative_config,
        max_batch_size=64,
        cuda_graph_config=CudaGraphConfig(max_batch_size=64, enable_padding=True),
    ) as llm:
        for batch_size in (1, 64):
            prompts = [f"{number} facts about the Moon:" for number in range(10, 10 + batch_size)]
            results = llm.generate(prompts, SamplingParams(max_tokens=256))
            draft_lens = Counter(step["runtimeDraftLen"] for step in llm.get_stats())
            print(results[0].outputs[0].text)
            print(f"Batch of {batch_size}, steps by draft length: {dict(draft_lens)}")


if __name__ == "__main__":  # MPI workers import this file.
    main()
