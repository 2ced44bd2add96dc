import json

from trtllm_dyndraft.bench.client import encode_request
from trtllm_dyndraft.bench.data.samples import Sample
from trtllm_dyndraft.bench.runner import SamplingOptions, build_request


def test_requests_are_greedy_without_a_temperature_in_process_and_over_http(caplog):
    sample, sampling = Sample([1], 4), SamplingOptions(top_p=0.9)
    params = build_request(sample, sampling, seed=0).params
    _, body = encode_request("m", sample, sampling, seed=0)
    assert params.temperature == json.loads(body)["temperature"] == 0
    assert caplog.messages == ["--top-p and --top-k do not apply without --temperature"]
