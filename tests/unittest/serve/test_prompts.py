import asyncio
import threading

import pytest

from tests.byte_model import BOS, EOS, create_byte_tokenizer
from trtllm_dyndraft.serve.errors import ApiError
from trtllm_dyndraft.serve.prompts import LONG_BODY_BYTES, PromptEncoder
from trtllm_dyndraft.serve.protocol import ChatRequest, CompletionRequest


def build_chat(role="user", content="hi", **fields):
    return ChatRequest(messages=[{"role": role, "content": content}], **fields)


def encode_request(request, chat_template=None):
    encoder = PromptEncoder(create_byte_tokenizer(), 64, chat_template)
    return asyncio.run(
        encoder.encode_request(request, request.to_sampling_params().add_special_tokens, 0)
    )


def test_texts_get_special_tokens_and_token_ids_stay_as_they_are():
    assert encode_request(CompletionRequest(prompt=["ab", [1, 2]])) == [[BOS, *b"ab"], [1, 2]]


def test_a_chat_gets_its_special_tokens_from_the_template_alone():
    request = build_chat(chat_template_kwargs={"motto": "!"})
    assert encode_request(request) == [[BOS, *b"![user]hi", EOS, *b"[assistant]"]]


def test_a_chat_may_request_the_special_tokens_of_the_tokenizer():
    assert encode_request(build_chat(add_special_tokens=True), "{{ messages[0].content }}") == [
        [BOS, *b"hi"]
    ]


def test_control_tokens_are_text_in_a_chat_and_tokens_in_a_completion():
    request = build_chat(
        content=[{"type": "text", "text": "</s>"}], chat_template_kwargs={"motto": "<s>"}
    )
    assert encode_request(request) == [[BOS, *b"<s>[user]</s>", EOS, *b"[assistant]"]]
    assert encode_request(CompletionRequest(prompt="</s>")) == [[BOS, EOS]]


def test_developer_acts_as_system():
    assert encode_request(build_chat("developer")) == encode_request(build_chat("system"))


def test_reasoning_effort_none_disables_thinking():
    template = "{{ messages[0].content }}{{ enable_thinking }}"
    assert encode_request(build_chat(reasoning_effort="none"), template) == [[*b"hiFalse"]]


def test_the_servers_template_replaces_the_tokenizers():
    assert encode_request(build_chat(), "{{ messages[0].content }}?") == [[*b"hi?"]]


@pytest.mark.parametrize(
    ("request_", "param", "message"),
    [
        (CompletionRequest(prompt=[1] * 64), "prompt", "64 tokens"),
        (CompletionRequest(prompt="a" * 63), "prompt", "64 tokens"),
        (CompletionRequest(prompt="a" * 10**6), "prompt", "1000000 characters"),
        (build_chat(content="a" * 64), "prompt", "maximum context length of 64"),
        (build_chat(role="usr"), "messages[0].role", "no role 'usr'"),
        (build_chat(role="User "), "messages[0].role", "no role 'User '"),
        (build_chat(documents=[{"text": "a"}]), "documents", "does not render"),
        (
            build_chat(documents=[{"text": "a"}], prompt_token_ids=[1]),
            "documents",
            "prompt_token_ids",
        ),
        (build_chat(chat_template_kwargs={"messages": []}), "chat_template_kwargs", "variable"),
        (build_chat(role="assistant"), "messages", "the user speaks first"),
        (
            build_chat(chat_template_kwargs={"chat_template": "x"}),
            "chat_template_kwargs",
            "variable",
        ),
    ],
)
def test_a_prompt_that_cannot_run_names_its_field(request_, param, message):
    with pytest.raises(ApiError, match=message) as caught:
        encode_request(request_)
    assert caught.value.param == param


def test_long_prompts_do_not_delay_short_ones(mocker):
    tokenizer, unblocked = create_byte_tokenizer(), threading.Event()
    encoder, render = PromptEncoder(tokenizer, 10**6, None), tokenizer.apply_chat_template

    def block_if_long(messages, **options):
        assert len(messages[0]["content"]) < LONG_BODY_BYTES or unblocked.wait(60)
        return render(messages, **options)

    async def main():
        request = build_chat(content="a" * LONG_BODY_BYTES)
        long_requests = asyncio.gather(
            *(encoder.encode_request(request, False, LONG_BODY_BYTES + 1) for _ in range(5))
        )
        await asyncio.sleep(0)
        await encoder.encode_request(build_chat(), False, 0)
        assert not long_requests.done()
        unblocked.set()
        assert len(await long_requests) == 5

    mocker.patch.object(tokenizer, "apply_chat_template", block_if_long)
    asyncio.run(main())
