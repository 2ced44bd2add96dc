"""The LLM API: inputs, streams, cancelling, failures and shutdown."""

import asyncio
import gc
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest

from tests.byte_model import BOS, create_byte_tokenizer, write_byte_model
from tests.engine_helpers import (
    ScriptedPolicy,
    call_on_engine_thread,
    force_draft_lens,
    generate_greedy,
    get_output_tokens,
    start_llm,
)
from tests.trained_models import generate_toy_text
from trtllm_dyndraft import LLM, AutoDraftConfig, NGramDecodingConfig, RequestError, SamplingParams
from trtllm_dyndraft.config import upstream_fields
from trtllm_dyndraft.core.auto.profile import Profile

PROMPT = generate_toy_text(0, 8)


@pytest.fixture(scope="module")
def llm(trained):
    tokenizer = create_byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = None  # Its special tokens are not the model's.
    with start_llm(
        trained.target, trained.config(), tokenizer=tokenizer, skip_tokenizer_init=False
    ) as llm:
        yield llm


def test_importing_the_package_and_a_config_loads_no_torch():
    code = (
        "import sys; from trtllm_dyndraft import *; from trtllm_dyndraft.llmapi import *;"
        "import trtllm_dyndraft.cli.main;"
        "NGramDecodingConfig(max_draft_len=2); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_prompt_may_be_text_ids_an_array_or_a_mapping(llm):
    ids = list(b"hello")
    forms = ["hello", ids, np.array(ids), {"prompt": "hello"}, {"prompt_token_ids": ids}]
    results = llm.generate(forms, use_tqdm=False)
    assert get_output_tokens(results) == [llm.generate("hello").outputs[0].token_ids] * 5
    assert results[0].prompt_token_ids == ids
    assert results[0].outputs[0].text == bytes(results[0].outputs[0].token_ids).decode()
    assert pickle.loads(pickle.dumps(results[0])).outputs == results[0].outputs
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([1, 128], {}, "token id 128"),
        ([-1], {}, "token id -1"),
        ([], {}, "empty"),
        ([1.5], {}, "list of token ids"),
        ("\ud800", {}, "valid text"),
        ([1] * 512, {}, "no output capacity in max_seq_len=512"),
        ([1, True], {}, "list of token ids"),
        ({"prompt": "a", "multi_modal_data": {"image": []}}, {}, "not supported by the embedded"),
        ({"promt": "a"}, {}, "did you mean 'prompt'"),
        ({}, {}, "list of token ids"),
        ([1], {"logprobs": 21}, "logprobs=21 is not supported"),
        ([1], {"top_p_min": 0.1}, "top_p_min=0.1 is not supported by the embedded engine"),
        ([1], {"embedding_bias": np.zeros(128)}, "use logit_bias instead"),
        ([1], {"logit_bias": {999: 1}}, "logit_bias"),
        ([1], {"logit_bias": dict.fromkeys(range(128), -np.inf)}, "masks every token"),
        ([1], {"use_beam_search": True}, "use_beam_search"),
        ([1], {"best_of": 2}, "best_of"),
        ([1], {"synthetic_acceptance_rates": [0.5]}, "synthetic"),
    ],
)
def test_an_invalid_request_fails_without_affecting_others(llm, prompt, settings, message):
    params = [SamplingParams(best_of=1), SamplingParams(**settings)]
    good, bad = llm.generate([PROMPT, prompt], params, use_tqdm=False)
    assert (good.error, len(good.outputs[0].token_ids)) == (None, 32)
    assert message in bad.error
    with pytest.raises(RequestError, match=message):
        llm.generate_async(prompt, params[1])


def test_max_tokens_is_clamped_to_the_kv_cache_and_a_longer_prompt_is_rejected(trained):
    with start_llm(trained.target, kv_cache_config={"max_tokens": 64}) as llm:
        fits, clamped, too_long = generate_greedy(llm, [PROMPT, PROMPT, [1] * 64], [56, 57, 1])
    assert fits.outputs[0].length == clamped.outputs[0].length == 56
    assert "KV cache" in too_long.error


@pytest.mark.parametrize("min_tokens", [None, 300, 10**30])
def test_max_tokens_is_clamped_to_the_context(llm, min_tokens):
    params = SamplingParams(max_tokens=300, min_tokens=min_tokens)
    output = llm.generate([1] * 500, params).outputs[0]
    assert (output.length, output.finish_reason) == (12, "length")


@pytest.mark.parametrize("settings", [{"top_p": 0.95}, {"top_k": 50}, {"min_p": 0.01}])
def test_a_filter_without_a_temperature_samples_at_temperature_one(llm, settings):
    implicit, explicit = (
        llm.generate(PROMPT, SamplingParams(n=3, best_of=3, seed=1, **settings, **temperature))
        for temperature in ({}, {"temperature": 1})
    )
    samples = [tuple(output.token_ids) for output in implicit.outputs]
    assert samples == [tuple(output.token_ids) for output in explicit.outputs]
    assert len(set(samples)) == 3


def test_min_tokens_bans_the_end_token_even_where_it_is_ignored(llm):
    params = SamplingParams(
        max_tokens=6, min_tokens=3, end_id=5, ignore_eos=True, logit_bias={5: 99}
    )
    token_ids = llm.generate(PROMPT, params).outputs[0].token_ids
    assert [token == 5 for token in token_ids] == [False] * 3 + [True] * 3


def test_boolean_logprobs_and_the_cumulative_logprob(llm):
    disabled, enabled = (
        llm.generate(PROMPT, SamplingParams(temperature=2, seed=0, logprobs=value)).outputs[0]
        for value in (False, True)
    )
    assert (disabled.logprobs, disabled.cumulative_logprob) == ([], None)
    assert [list(row) for row in enabled.logprobs] == [[token] for token in enabled.token_ids]
    expected = sum(entry.logprob for row in enabled.logprobs for entry in row.values())
    assert enabled.cumulative_logprob == pytest.approx(expected)


def test_each_sample_reports_its_own_tokens_per_iteration(llm):
    llm.get_stats()
    result = llm.generate(PROMPT, SamplingParams(n=6, seed=0, temperature=1))
    step_counts = [output.length / output.avg_decoded_tokens_per_iter for output in result.outputs]
    assert len(set(step_counts)) > 1
    assert sum(step_counts) == pytest.approx(sum(s["numDecoding"] for s in llm.get_stats()))
    assert result.decoding_iter == pytest.approx(max(step_counts))


def test_upstream_keywords_are_accepted_ignored_or_rejected(llm):
    expected = get_output_tokens([llm.generate(PROMPT)])
    results = llm.generate([PROMPT], use_tqdm=False, lora_request=[None], priority=[0.9])
    assert get_output_tokens(results) == expected
    assert get_output_tokens([llm.generate_async(PROMPT, priority=0.9).result()]) == expected
    for generate in (llm.generate, llm.generate_async):
        with pytest.raises(RequestError, match=r"lora_request=.* not supported by the embedded"):
            generate(PROMPT, lora_request=object())
        with pytest.raises(RequestError, match="unknown key 'max_tokens'"):
            generate(PROMPT, max_tokens=3)


def test_every_upstream_attribute_exists_or_is_reported_as_unsupported(llm):
    result = llm.generate(PROMPT)
    for owner, table in [
        (llm, upstream_fields.LLM_ATTRIBUTES),
        (result, upstream_fields.REQUEST_OUTPUT_ATTRIBUTES),
        (result.outputs[0], upstream_fields.COMPLETION_OUTPUT_ATTRIBUTES),
    ]:
        assert not hasattr(owner, "misspelt")
        for name, field in table.items():
            if field.status == "supported":
                assert hasattr(owner, name)
            elif field.neutral_values:
                assert getattr(owner, name) == field.neutral_values[0]
            else:
                with pytest.raises(AttributeError, match="not supported by the embedded engine"):
                    getattr(owner, name)


@pytest.mark.parametrize("streaming", [False, True])
def test_cancelling_the_waiting_task_leaves_the_request_running_as_upstream_does(llm, streaming):
    async def read_output(result):
        return [update async for update in result] if streaming else await result.aresult()

    async def cancel_reader(result):
        task = asyncio.create_task(read_output(result))
        await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    with llm.paused():
        result = llm.generate_async(PROMPT, streaming=streaming)
        asyncio.run(cancel_reader(result))
    assert (result.result().outputs[0].length, result.aborted()) == (32, False)


def test_stream_diffs_concatenate_to_the_full_output(llm):
    params = SamplingParams(max_tokens=60)
    expected = llm.generate(PROMPT, params).outputs[0]

    async def read_output():
        return [update async for update in llm.generate_async(PROMPT, params, streaming=True)]

    for updates in (
        list(llm.generate_async(PROMPT, params, streaming=True)),
        asyncio.run(read_output()),
    ):
        parts = [update.outputs[0] for update in updates]
        assert "".join(part.text_diff for part in parts) == expected.text
        assert [token for part in parts for token in part.token_ids_diff] == expected.token_ids
        assert [update.finished for update in updates] == [False] * (len(updates) - 1) + [True]


def test_every_wait_method_returns_the_full_output_before_and_after_completion(llm):
    async def await_result(result):
        return await result

    async def get_last_update(result):
        return [update async for update in result][-1]

    expected = llm.generate(PROMPT).outputs[0].token_ids
    for wait in (
        lambda result: result.result(),
        lambda result: list(result)[-1],
        lambda result: asyncio.run(await_result(result)),
        lambda result: asyncio.run(get_last_update(result)),
    ):
        result = llm.generate_async(PROMPT)
        assert get_output_tokens([wait(result), wait(result)]) == [expected] * 2


def test_a_wait_that_times_out_leaves_the_request_running(llm):
    with llm.paused():
        result = llm.generate_async(PROMPT)
        with pytest.raises(TimeoutError):
            result.result(timeout=0)
        with pytest.raises(asyncio.TimeoutError):
            asyncio.run(asyncio.wait_for(result.aresult(), 0.01))
    assert result.result().outputs[0].finish_reason == "length"


def test_abort_frees_kv_pages_without_affecting_other_requests(llm):
    params = SamplingParams(max_tokens=200)
    expected = llm.generate(PROMPT, params).outputs[0].token_ids
    with llm.paused():
        cancelled, other, unscheduled = (llm.generate_async(PROMPT, params) for _ in range(3))
        unscheduled.abort()
        llm.add_listener(cancel := lambda *_: cancelled.outputs[0].length > 5 and cancelled.abort())
    assert other.result().outputs[0].token_ids == expected
    llm.remove_listener(cancel)
    for result in (cancelled.result(), unscheduled.result()):
        output = result.outputs[0]
        assert result.aborted()
        assert (output.finish_reason, output.token_ids) == ("cancelled", expected[: output.length])
    assert llm.get_stats()[-1]["kvCacheStats"]["usedNumBlocks"] == 0


def test_target_model_is_the_loaded_decoder(llm):
    assert llm.target_model.config.vocab_size == llm.vocab_size == 128


def test_threads_share_one_engine(llm):
    prompts, results = [generate_toy_text(seed, 5) for seed in range(6)], {}
    threads = [
        threading.Thread(target=lambda i=i: results.update({i: llm.generate(prompts[i])}))
        for i in range(6)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert get_output_tokens(results[i] for i in range(6)) == get_output_tokens(
        generate_greedy(llm, prompts, 32)
    )


def test_stats_cover_the_iterations_since_the_last_call_up_to_a_bound(trained):
    with start_llm(trained.target, iter_stats_max_iterations=5) as llm:
        generate_greedy(llm, [PROMPT], 12)
        assert [entry["iter"] for entry in llm.get_stats()] == [8, 9, 10, 11, 12]
        assert llm.get_stats() == []


def test_get_stats_async_waits_for_iterations_until_the_timeout(llm):
    async def read_stats():
        stream = llm.get_stats_async(timeout=None)
        first = asyncio.ensure_future(anext(stream))
        await asyncio.sleep(0)
        result = llm.generate_async(PROMPT)
        entries = [await first]
        await result
        entries += [await anext(stream) for _ in range(result.decoding_iter - 1)]
        assert sum(entry["numEmittedTokens"] for entry in entries) == 32
        assert [entry async for entry in llm.get_stats_async(timeout=0.03)] == []

    llm.get_stats()
    asyncio.run(read_stats())


def test_a_member_of_the_other_engine_raises_an_error_that_names_it(llm, mocker):
    with pytest.raises(AttributeError, match=r"LLM\.upstream needs engine='trtllm'"):
        _ = llm.upstream
    backend = mocker.patch("trtllm_dyndraft.trtllm.backend.TrtllmBackend").return_value
    trtllm = LLM("model", engine="trtllm")
    assert (trtllm.upstream, trtllm.llm_id) == (backend.upstream, backend.llm_id)
    assert (llm.capabilities.can_pause, trtllm.capabilities.can_pause) == (True, False)
    for name in ("paused", "set_draft_policy", "add_listener", "policy", "failure"):
        assert hasattr(llm, name)
        with pytest.raises(AttributeError, match=f"LLM.{name} needs engine='embedded'"):
            getattr(trtllm, name)


def test_streaming_may_be_positional(llm):
    output = llm.generate_async(PROMPT, SamplingParams(max_tokens=2), True)
    assert output.result().streaming


def test_a_failed_engine_fails_running_requests_and_rejects_new_ones(trained):
    with start_llm(trained.target) as llm:
        engine = call_on_engine_thread(llm, lambda engine: engine)
        engine.step = lambda: 1 / 0 if engine.has_work else None
        with pytest.raises(RequestError, match="engine has failed"):
            llm.generate_async(PROMPT).result()
        with pytest.raises(RuntimeError, match="engine has failed"):
            llm.generate_async(PROMPT)


def test_a_failing_listener_does_not_stop_the_engine(llm, caplog):
    llm.add_listener(failing_listener := lambda *_: 1 / 0)
    assert len(llm.generate(PROMPT).outputs[0].token_ids) == 32
    llm.remove_listener(failing_listener)
    assert "ZeroDivisionError" in caplog.text


def test_shutdown_cancels_and_an_unreferenced_llm_stops_its_thread(trained):
    with start_llm(trained.target) as llm:
        result = llm.generate_async(PROMPT, SamplingParams(max_tokens=500))
    assert result.result().outputs[0].finish_reason in ("cancelled", "length")
    with pytest.raises(RuntimeError, match="shut down"):
        llm.generate_async(PROMPT)
    unreferenced = start_llm(trained.target)
    unreferenced.generate(PROMPT)
    thread = call_on_engine_thread(unreferenced, lambda _: threading.current_thread())
    del unreferenced
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()


def test_options_are_supported_ignored_or_rejected(trained, caplog):
    with start_llm(
        trained.target, tensor_parallel_size=1, kv_cache_config={"enable_partial_reuse": True}
    ):
        assert "kv_cache_config.enable_partial_reuse" in caplog.text
    with pytest.raises(ValueError, match="tensor_parallel_size=2"):
        start_llm(trained.target, tensor_parallel_size=2)
    with pytest.raises(ValueError, match="did you mean 'max_batch_size'"):
        start_llm(trained.target, max_batchsize=2)
    with pytest.raises(ValueError, match="skip_tokenizer_init"):
        LLM(trained.target, engine="embedded", device="cpu")


@pytest.mark.parametrize(
    ("field", "value"), [("max_tokens", 2.5), ("n", 0), ("logprobs", -1), ("temprature", 1)]
)
def test_a_field_that_is_assigned_later_is_validated(llm, field, value):
    params = SamplingParams()
    setattr(params, field, value)
    with pytest.raises(RequestError, match=field):
        llm.generate(PROMPT, params)


def test_a_request_that_ends_in_a_failing_step_still_finishes(trained):
    class FailingPolicy(ScriptedPolicy):
        def observe(self, outcome):
            raise KeyError

    with start_llm(trained.target, trained.config()) as llm:
        llm.set_draft_policy(FailingPolicy([1]))
        assert llm.generate_async(PROMPT, SamplingParams(max_tokens=1)).wait(60)
        assert isinstance(llm.failure, KeyError)


def test_generate_raises_instead_of_deadlocking(llm):
    with llm.paused(), pytest.raises(RuntimeError, match="generate_async"):
        llm.generate(PROMPT)


def test_a_special_token_works_as_a_stop_string(tmp_path):
    with start_llm(write_byte_model(tmp_path), skip_tokenizer_init=False) as llm:
        output = llm.generate("a", SamplingParams(stop="<s>", logit_bias={BOS: 99})).outputs[0]
    assert (output.token_ids, output.text, output.finish_reason) == ([BOS], "", "stop")


def test_a_failed_switch_keeps_the_previous_policy(trained, tmp_path):
    with start_llm(trained.target, trained.config()) as llm:
        policy = force_draft_lens(llm, [(2, 6)])
        chain_only = AutoDraftConfig(per_request=False, branches=False, suffix_match=False)
        with pytest.raises(FileNotFoundError):
            llm.set_draft_policy(
                "auto", chain_only.model_copy(update={"load_profile": tmp_path / "none"})
            )
        generate_greedy(llm, [PROMPT], 9)
    assert policy.outcomes[1].num_drafted.tolist() == [5]


def test_paths_expand_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_byte_model(tmp_path / "model")
    for auto, options in [
        ({"save_profile": "~/profile.json"}, {}),
        ({"load_profile": "~/profile.json"}, {"tokenizer": "~/model"}),
    ]:
        spec = NGramDecodingConfig(max_draft_len=1, draft_len_schedule="auto", auto_config=auto)
        with start_llm(
            "~/model", spec, skip_tokenizer_init=False, max_batch_size=1, **options
        ) as llm:
            assert llm.generate("a").prompt_token_ids == [BOS, ord("a")]
    assert (tmp_path / "profile.json").is_file()


def test_an_unwritable_profile_path_is_rejected_before_the_model_loads(tmp_path):
    (tmp_path / "file").touch()
    auto = {"save_profile": tmp_path / "file" / "profile.json"}
    spec = NGramDecodingConfig(max_draft_len=1, draft_len_schedule="auto", auto_config=auto)
    with pytest.raises(ValueError, match=r"cannot write .*profile\.json"):
        start_llm(tmp_path, spec)


def test_the_profile_is_saved_to_the_path_of_the_latest_policy(tmp_path):
    write_byte_model(tmp_path / "model")
    with start_llm(
        tmp_path / "model", NGramDecodingConfig(max_draft_len=1), max_batch_size=1
    ) as llm:
        llm.set_draft_policy("auto", AutoDraftConfig(save_profile=tmp_path / "profile.json"))
    assert Profile.load(tmp_path / "profile.json").timings
