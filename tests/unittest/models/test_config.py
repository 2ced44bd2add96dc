"""A config key that changes the computation is implemented or rejected by name."""

import pytest

from tests.tiny_models import edit_config
from tests.unittest.models.harness import load_target

LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma2"}, "model_type 'gemma2'.*llama, mistral, qwen2, qwen3, mimo"),
        ({"model_type": None}, "model_type None"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"draft_vocab_size": 96}, "is a draft head.*speculative_model"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"use_mrope": True}, "use_mrope"),
        ({"attention_chunk_size": 64}, "attention_chunk_size"),
        ({"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk_attention_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"rope_parameters": LONGROPE}, "rope_parameters.rope_type='longrope'"),
        ({"rope_scaling": {"type": "yarn"}}, "factor"),
        ({"rope_scaling": {"type": "linear", "factor": 0.0}}, "rope_scaling=.*not finite"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "for each layer type"),
        ({"layer_types": ["chunked_attention"] * 3}, "layer_types has 'chunked_attention'"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window=0"),
        ({"architectures": [1]}, "architecture 1"),
        ({"rope_scaling": "yarn"}, "wrong type"),
        ({"eos_token_id": "</s>"}, "eos_token_id.*'</s>'"),
        ({"hidden_size": None}, "hidden_size.*None"),
        ({"num_hidden_layers": 0}, "num_hidden_layers=0"),
        ({"num_key_value_heads": 3}, "num_key_value_heads=3 must divide"),
    ],
)
def test_an_unsupported_config_is_rejected_before_weights_are_read(llama, changes, message):
    (llama / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=message):
        load_target(edit_config(llama, **changes))


def test_the_context_is_the_models_unless_a_shorter_one_is_given(llama):
    assert load_target(llama).max_seq_len == 512
    assert len(load_target(llama, max_seq_len=100).layers[0].attention.cos_sin) == 228
    with pytest.raises(ValueError, match=r"max_seq_len=513.*max_position_embeddings allows 512"):
        load_target(llama, max_seq_len=513)


def test_yarn_extends_the_context(llama):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    assert load_target(edit_config(llama, rope_scaling=yarn)).max_seq_len == 2048


def test_a_sliding_window_does_not_limit_the_context(llama):
    edit_config(llama, model_type="mistral", architectures=None, max_position_embeddings=8192)
    decoder = load_target(llama)
    assert (decoder.max_seq_len, decoder.config.sliding_window) == (8192, 4096)


def test_code_in_a_checkpoint_never_runs(llama):
    (llama / "custom.py").write_text(f"open({str(llama / 'ran')!r}, 'w')")
    load_target(edit_config(llama, auto_map={"AutoConfig": "custom.Config"}))
    assert not (llama / "ran").exists()


@pytest.mark.parametrize("written", [12, 12.0, "12", [12, 7]])
def test_eos_token_ids_come_from_both_config_files(llama, written):
    (llama / "generation_config.json").write_text('{"eos_token_id": [7, 0, 9]}')
    assert load_target(edit_config(llama, eos_token_id=written)).config.eos_token_ids == {
        0,
        7,
        9,
        12,
    }


def test_an_unknown_dtype_is_rejected(llama):
    with pytest.raises(ValueError, match="not 'int8'"):
        load_target(llama, dtype="int8")
