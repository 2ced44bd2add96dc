"""The tensor ops of a step. `registry` describes their reference, CPU and Triton back ends."""

from trtllm_dyndraft.ops.cpu import attention as cpu_attention
from trtllm_dyndraft.ops.cpu import kv_cache as cpu_kv_cache
from trtllm_dyndraft.ops.reference import (
    attention,
    draft_sampling,
    draft_selection,
    draft_tree,
    elementwise,
    kv_cache,
    ngram,
    rejection,
    sampling,
    synthetic,
    verify,
)
from trtllm_dyndraft.ops.registry import register_op

gather_rows = register_op(elementwise.gather_rows)
rms_norm = register_op(elementwise.rms_norm)
add_rms_norm = register_op(elementwise.add_rms_norm)
silu_and_mul = register_op(elementwise.silu_and_mul)

rope_and_cache = register_op(kv_cache.rope_and_cache, cpu=cpu_kv_cache.rope_and_cache)
paged_attention = register_op(attention.paged_attention, cpu=cpu_attention.paged_attention)
compact_kv = register_op(kv_cache.compact_kv)

gather_requests = register_op(verify.gather_requests)
verify_tree = register_op(verify.verify_tree)
find_ngram_match = register_op(ngram.find_ngram_match)
init_draft_tree = register_op(draft_tree.init_draft_tree)
expand_draft_tree = register_op(draft_tree.expand_draft_tree)
update_calibration = register_op(draft_tree.update_calibration)
select_draft_tokens = register_op(draft_selection.select_draft_tokens)
sample_synthetic_tokens = register_op(synthetic.sample_synthetic_tokens)

sample_target_tokens = register_op(sampling.sample_target_tokens)
compute_target_logprobs = register_op(sampling.compute_target_logprobs)
sample_draft_tokens = register_op(draft_sampling.sample_draft_tokens)
update_token_history = register_op(sampling.update_token_history)
rejection_sample = register_op(rejection.rejection_sample)
