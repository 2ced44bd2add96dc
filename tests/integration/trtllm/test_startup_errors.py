"""What fails at start-up, and whether the error names the cause and the remedy."""

import pytest

from tests.integration.trtllm.harness import IS_RC17_LAYOUT, STOCK_AUTO, UPSTREAM_SOURCE, needs_rc24

IMPORTS = """
from tensorrt_llm._torch.pyexecutor.cuda_graph_runner import CUDAGraphRunner
from tensorrt_llm._torch.pyexecutor.py_executor import LlmRequest, PyExecutor, SampleState
from tensorrt_llm._torch.pyexecutor.py_executor import ScheduledRequests
"""


@pytest.mark.parametrize(("args", "options"), [({"engine": "trtllm"}, {}), ({}, STOCK_AUTO)])
def test_version_1_2_is_rejected(host, args, options):
    host.set_version("1.2.1")
    log = host.get_failure_log(host.build_args() | args, **options)
    assert all(words in log for words in ("1.2.1 ignores", "1.3 or later", "embedded"))


@pytest.mark.parametrize(
    ("spec", "args", "cause"),
    [
        ({"decoding_type": "NGram"}, {}, "NGRAM"),
        ({"use_dynamic_tree": True, "dynamic_tree_max_topK": 2}, {}, "use_dynamic_tree"),
        ({}, {"context_parallel_size": 2}, "context_parallel_size=2"),
        pytest.param(
            {"decoding_type": "MTP", "max_draft_len": None},
            {},
            "auto needs speculative_config.max",
            marks=needs_rc24,
        ),
    ],
)
def test_auto_is_rejected_before_a_worker_starts(host, spec, args, cause):
    assert cause in host.get_failure_log(host.build_args(**spec) | args, **STOCK_AUTO)
    assert not list(host.directory.glob("rank*.json"))


def test_auto_is_rejected_with_the_acceptance_gate(host):
    key = "acceptance_window" if IS_RC17_LAYOUT else "acceptance_rate_window_size"
    args = host.build_args(**{key: 8})
    assert "auto replaces the acceptance gate" in host.get_failure_log(args, **STOCK_AUTO)


@pytest.mark.skipif(
    bool(UPSTREAM_SOURCE) and not IS_RC17_LAYOUT, reason="its guided decoder takes the draft length"
)
def test_auto_is_rejected_with_a_guided_decoder_for_one_length(host):
    args = host.build_args() | {"guided_decoding_backend": "llguidance"}
    assert "masks for max_draft_len only" in host.get_failure_log(args, **STOCK_AUTO)


def test_a_profile_path_that_cannot_be_written_is_rejected(host):
    options = STOCK_AUTO | {"TRTLLM_DYNDRAFT_SAVE_PROFILE": "job.json/p.json"}
    assert "cannot write" in host.get_failure_log(host.build_args(), **options).splitlines()[-1]


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ("del PyExecutor._update_requests", "PyExecutor._update_requests: not found"),
        ("del ScheduledRequests.batch_size", "ScheduledRequests.batch_size: not found"),
        ("LlmRequest.__init__ = lambda self: None", "LlmRequest.py_draft_tokens: not found"),
        (
            "del SampleState.__dataclass_fields__['requests'], SampleState.__init__",
            "SampleState.requests: not found",
        ),
        (
            "CUDAGraphRunner._round_up_batch_size_with_draft_len = lambda self, size, width: 0",
            "takes (size, width), not (batch_size, draft_len)",
        ),
    ],
)
def test_one_changed_name_or_signature_installs_no_hook(host, change, error):
    script = f"""{IMPORTS}
from tensorrt_llm.llmapi.llm_args import TorchLlmArgs
from trtllm_dyndraft import LLM

{change}
classes = (PyExecutor, CUDAGraphRunner, TorchLlmArgs)
attributes = [dict(vars(item)) for item in classes]
try:
    LLM({host.model!r})
except ValueError as error:
    print(error)
assert attributes == [dict(vars(item)) for item in classes]
"""
    assert error in host.run_script(script)
