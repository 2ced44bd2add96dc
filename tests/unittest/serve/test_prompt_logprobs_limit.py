"""`echo` with `logprobs` is limited over all of a request's prompts and samples."""

import pytest

from trtllm_dyndraft import SamplingParams
from trtllm_dyndraft.serve.completions import _validate_prompt_logprobs
from trtllm_dyndraft.serve.errors import ApiError


def test_more_than_two_million_prompt_logprobs_are_rejected():
    params, prompts = SamplingParams(n=100, temperature=1, prompt_logprobs=19), [[1] * 500] * 2
    _validate_prompt_logprobs(params, prompts)
    with pytest.raises(ApiError, match="logprobs=19, n=100 and 1001 prompt tokens") as error:
        _validate_prompt_logprobs(params, [*prompts, [1]])
    assert error.value.status == 400
