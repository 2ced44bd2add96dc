"""The entry point of the wheel's .pth file. It imports nothing but wrapt until it is needed."""

from __future__ import annotations

import wrapt


def install_import_hook() -> None:
    """Apply `TRTLLM_DYNDRAFT` to every `tensorrt_llm.LLM` that this process builds."""
    wrapt.register_post_import_hook(
        "trtllm_dyndraft.trtllm.arguments:install_args_hook", "tensorrt_llm.llmapi.llm_args"
    )
