"""Stream one answer from a running server, with speculation and without.

python examples/openai_client.py [BASE_URL]
"""

import os
import sys

from openai import OpenAI

base_url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
client = OpenAI(base_url=base_url, api_key=os.environ.get("TRTLLM_DYNDRAFT_API_KEY", "unused"))
model = client.models.list().data[0].id

for max_draft_len in (None, 0):  # None leaves the length to the server, and 0 opts out.
    stream = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": "Why is the sky blue?"}],
        temperature=0,
        max_tokens=64,
        stream=True,
        extra_body={"max_draft_len": max_draft_len},
    )
    for chunk in stream:
        (choice,) = chunk.choices
        print(choice.delta.content, end="", flush=True)
    print(f"\n[{max_draft_len=}: {choice.avg_decoded_tokens_per_iter:.2f} tokens a step]\n")
