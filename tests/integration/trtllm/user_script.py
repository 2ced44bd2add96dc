"""A user's program. With `tensorrt_llm` as its package, it knows nothing of the extension.

It runs the waves of `job.json` through one `LLM`, and writes `result.json`.
"""

import importlib
import json
import sys
from pathlib import Path

from tests.integration.trtllm.simulation.gpu import WAVE_SIZE_FILE


def submit_request(llm, package, request):
    from tensorrt_llm import DisaggregatedParams
    from tensorrt_llm.scheduling_params import SchedulingParams

    options = {}
    if request["rank"] is not None:
        options["scheduling_params"] = SchedulingParams(
            attention_dp_rank=request["rank"], attention_dp_relax=False
        )
    if request["context_tokens"]:
        first_token, *draft_tokens = request["context_tokens"]
        options["disaggregated_params"] = DisaggregatedParams(
            request_type="generation_only",
            first_gen_tokens=[first_token],
            draft_tokens=draft_tokens,
            ctx_request_id=1,
        )
    params = package.SamplingParams(
        max_tokens=request["max_tokens"], temperature=request["temperature"], ignore_eos=True
    )
    return llm.generate_async(request["prompt"], params, **options)


def run_job(package):
    job, outputs = json.loads(Path("job.json").read_text()), []
    with package.LLM(job["model"], **job["args"]) as llm:
        for wave in job["waves"]:
            Path(WAVE_SIZE_FILE).write_text(str(len(wave)))
            try:
                results = [submit_request(llm, package, request) for request in wave]
                outputs += [list(result.result().outputs[0].token_ids) for result in results]
            finally:
                # Otherwise a shutdown after an error blocks: the executor waits for a full wave.
                Path(WAVE_SIZE_FILE).write_text("1")
    stats = llm.get_stats() if package.__name__ == "trtllm_dyndraft" else None
    Path("result.json").write_text(json.dumps({"outputs": outputs, "stats": stats}))


if __name__ == "__main__":
    run_job(importlib.import_module(sys.argv[1]))
