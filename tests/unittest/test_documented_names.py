"""The import paths, members and arguments that the manual shows are the public API."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

PUBLIC_NAMES = {
    "": """
        AutoDraftConfig CudaGraphConfig DraftTargetDecodingConfig Eagle3DecodingConfig
        KvCacheConfig MTPDecodingConfig NGramDecodingConfig RequestError SamplingParams
        LLM.add_listener LLM.generate LLM.generate_async LLM.get_stats LLM.hardware LLM.paused
        LLM.set_draft_policy LLM.shutdown LLM.tokenizer LLM.upstream
        RequestOutput.abort RequestOutput.aresult RequestOutput.result
        RequestOutput.avg_decoded_tokens_per_iter
    """,
    ".bench.data.datasets": "Dataset",
    ".bench.sweep.plan": "Plan",
    ".bench.sweep.sweep": "Sweep.run",
    ".bench.sweep.tables": "print_sweep",
    ".core.auto.profile": "Profile.goodput Profile.load Profile.step_ms",
    ".core.policy": "Choice Load Outcome",
    ".distill.fitting": "train_head",
    ".distill.training": "Recipe",
}


@pytest.mark.parametrize("module", PUBLIC_NAMES)
def test_public_names_resolve(module):
    for name in PUBLIC_NAMES[module].split():
        assert pkgutil.resolve_name(f"trtllm_dyndraft{module}:{name}")


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        (":LLM.generate_async", "self inputs sampling_params streaming"),
        (".core.auto.profile:Profile.step_ms", "self batch_size draft_len context_len"),
        (".core.policy:Choice", "draft_len num_tokens"),
    ],
)
def test_positional_parameters_keep_their_order(name, parameters):
    signature = inspect.signature(pkgutil.resolve_name(f"trtllm_dyndraft{name}"))
    names = parameters.split()
    assert list(signature.bind_partial(*names).arguments) == names


def test_imports_in_the_manual_resolve():
    text = "\n".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    imports = re.findall(r"^from (trtllm_dyndraft\S*) import ([\w, ]+)$", text, re.MULTILINE)
    assert imports
    for module, names in imports:
        for name in names.split(", "):
            assert pkgutil.resolve_name(f"{module}:{name}")
