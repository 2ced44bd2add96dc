"""Generate with a draft length that follows the batch size."""

from trtllm_dyndraft import LLM, Eagle3DecodingConfig, SamplingParams

spec = Eagle3DecodingConfig(
    speculative_model="builtin:smollm2-135m",  # or a directory, or a hub name
    max_draft_len=4,
    draft_len_schedule={4: 4, 8: 2, 32: 1},  # or "auto"; None keeps max_draft_len
)
with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", speculative_config=spec) as llm:
    for result in llm.generate(["The capital of France is"], SamplingParams(max_tokens=64)):
        print(result.outputs[0].text, result.avg_decoded_tokens_per_iter)
