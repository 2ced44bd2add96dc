"""Each of TensorRT-LLM's fields is supported, ignored or rejected, and passes through to it."""

import dataclasses
import functools

import pytest

import trtllm_dyndraft
from trtllm_dyndraft import llmapi
from trtllm_dyndraft.config.base import format_suggestion
from trtllm_dyndraft.config.engine import EngineConfig
from trtllm_dyndraft.config.upstream_fields import (
    DECODING_TYPES,
    SAMPLING_PARAMS,
    SPECULATIVE_CONFIG,
)
from trtllm_dyndraft.llmapi import (
    AutoDraftConfig,
    CudaGraphConfig,
    DraftTargetDecodingConfig,
    DSparkDecodingConfig,
    Eagle3DecodingConfig,
    KvCacheConfig,
    MTPDecodingConfig,
    NGramDecodingConfig,
    SamplingParams,
)
from trtllm_dyndraft.trtllm.translate import translate_args, translate_sampling_params

create_engine_config = functools.partial(EngineConfig, model="model")
create_eagle3 = functools.partial(Eagle3DecodingConfig, speculative_model="head", max_draft_len=3)
FACTORIES = [create_engine_config, CudaGraphConfig, KvCacheConfig, SamplingParams, create_eagle3]


def test_both_packages_export_every_public_name():
    for name in llmapi.__all__:
        assert getattr(llmapi, name) is getattr(trtllm_dyndraft, name)
    assert not hasattr(llmapi, "Options")


@pytest.mark.parametrize("create", FACTORIES)
def test_each_field_has_the_effect_of_its_status(create):
    for key, field in create().upstream_fields.items():
        if field.status == "ignored":
            assert list(create(**{key: 7}).get_ignored_keys()) == [key]
        elif field.status == "unsupported":
            assert not list(create(**{key: field.neutral_values[0]}).get_ignored_keys())
            config = create(**{key: 7})
            with pytest.raises(ValueError, match=f"{key}=7 is not supported by the embedded"):
                list(config.get_ignored_keys())


def test_supported_fields_are_implemented():
    for options in (EngineConfig, CudaGraphConfig, KvCacheConfig, SamplingParams):
        for key, field in options.upstream_fields.items():
            assert (field.status == "supported") == (key in options.model_fields), key
    drafters = DSparkDecodingConfig, Eagle3DecodingConfig, MTPDecodingConfig, NGramDecodingConfig
    keys = {key for drafter in drafters for key in drafter.model_fields}
    keys |= {"num_nextn_predict_layers", "speculative_model_dir", "use_rejection_sampling"}
    for key, field in SPECULATIVE_CONFIG.items():
        assert (field.status == "supported") == (key in keys), key


def test_fields_that_the_embedded_engine_lacks_pass_through():
    def create_extras(table):
        return {key: 7 for key, field in table.items() if field.status != "supported"}

    for create in (CudaGraphConfig, KvCacheConfig, create_eagle3):
        extras = create_extras(create().upstream_fields)
        assert translate_args({"key": create(**extras)}).args["key"].items() >= extras.items()
    extras = create_extras(SAMPLING_PARAMS) | {"logprobs": 100}
    upstream_class = dataclasses.make_dataclass("UpstreamParams", list(extras))
    assert vars(translate_sampling_params(SamplingParams(**extras), upstream_class)[0]) == extras


@pytest.mark.parametrize("name", DECODING_TYPES)
def test_each_decoding_type_loads_or_is_reported_as_unsupported(name):
    spec = {"decoding_type": name, "max_draft_len": 3, "speculative_model": "head"}
    if DECODING_TYPES[name].status == "supported":
        assert create_engine_config(speculative_config=spec).speculative_config.max_draft_len == 3
    else:
        with pytest.raises(ValueError, match=f"'{name}' is not supported by the embedded engine"):
            create_engine_config(speculative_config=spec)


@pytest.mark.parametrize(
    ("settings", "our_setting"),
    [
        ({"use_dynamic_tree": True, "dynamic_tree_max_topK": 4}, "auto_config.branches"),
        ({"eagle_choices": [[0], [1]]}, "auto_config.branches"),
        ({"sa_config": {"threshold": 4}}, "auto_config.suffix_match"),
        ({"max_total_draft_tokens": 20}, 'draft_len_schedule="auto"'),
    ],
)
def test_a_tree_setting_is_rejected_with_the_name_of_ours(settings, our_setting):
    config = create_engine_config(speculative_config=create_eagle3(**settings))
    with pytest.raises(ValueError, match=our_setting):
        list(config.get_ignored_keys())


def test_upstream_values_of_supported_fields():
    assert not list(create_eagle3(max_total_draft_tokens=3).get_ignored_keys())
    assert create_eagle3(eagle3_layers_to_capture={-1}).eagle3_layers_to_capture == {-1}
    assert create_eagle3(use_rejection_sampling=True).rejection_sample_method == "standard"
    assert create_eagle3(use_rejection_sampling=False).rejection_sample_method == "match"
    with pytest.raises(ValueError, match="contradicts"):
        create_eagle3(use_rejection_sampling=True, rejection_sample_method="match")
    assert MTPDecodingConfig(max_draft_len=2, num_nextn_predict_layers=1).max_draft_len == 2
    assert KvCacheConfig(free_gpu_memory_fraction=None).free_gpu_memory_fraction == 0.9
    config = create_engine_config(
        max_batch_size=None, load_format="DUMMY", iter_stats_max_iterations=-1
    )
    assert (config.max_batch_size, config.load_format) == (256, "dummy")
    assert config.iter_stats_max_iterations > 10**9


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 0),
        ({"min_p": 0}, 0),
        ({"top_k": 0}, 1),
        ({"top_p": 1}, 1),
        ({"min_p": 0.1}, 1),
        ({"temperature": 0.7, "top_k": 2}, 0.7),
        ({"temperature": 0, "top_p": 0.9}, 0),
        ({"temperature": 0.7, "top_k": 1}, 0),
        ({"temperature": 0.7, "top_p": 0}, 0),
        ({"temperature": 0.7, "min_p": 1}, 0),
    ],
)
def test_the_effective_temperature(settings, expected):
    assert SamplingParams(**settings).effective_temperature == expected


def test_a_suggestion_is_close_and_supported():
    assert format_suggestion("Prot", ["host", "port"]) == "; did you mean 'port'?"
    assert format_suggestion("tool_parser", ["reasoning_parser"]) == ""
    for key in ("bad_words", "guided_json", "use_beam_serch"):
        with pytest.raises(ValueError, match=rf"unknown key '{key}' \["):
            SamplingParams(**{key: 1})


@pytest.mark.parametrize(
    ("create", "settings"),
    [
        (create_engine_config, {"max_batch_size": True}),
        (create_engine_config, {"tensor_parallel_size": True}),
        (create_engine_config, {"kv_cache_config": {"free_gpu_memory_fraction": True}}),
        (CudaGraphConfig, {"batch_sizes": [True, 2]}),
        (SamplingParams, {"temperature": False}),
        (SamplingParams, {"logit_bias": {3: True}}),
        (AutoDraftConfig, {"min_draft_len": True}),
        (create_eagle3, {"eagle3_layers_to_capture": {True}}),
        (create_eagle3, {"draft_len_schedule": {True: 3}}),
        (create_eagle3, {"draft_len_schedule": {1: 3, 8: False}}),
        (MTPDecodingConfig, {"num_nextn_predict_layers": True}),
        (DraftTargetDecodingConfig, {"max_draft_len": True}),
        (lambda **args: translate_args(args), {"speculative_config": {"max_draft_len": True}}),
    ],
)
def test_a_boolean_is_not_a_number(create, settings):
    with pytest.raises(ValueError, match="expected a number, not a boolean"):
        create(**settings)
