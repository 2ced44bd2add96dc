"""trtllm-serve: a YAML file, flags that override it, and two routes."""

import argparse
import json
import signal
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import yaml

from tensorrt_llm import LLM, SamplingParams


def main():
    parser = argparse.ArgumentParser(prog="trtllm-serve")
    parser.add_argument("command", nargs="?", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--config", type=Path)
    parser.add_argument("--host", default="localhost")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--max_batch_size", type=int)
    parser.add_argument("--log_level")
    flags = parser.parse_args()
    args = yaml.safe_load(flags.config.read_text()) if flags.config else {}
    if flags.max_batch_size:
        args["max_batch_size"] = flags.max_batch_size
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self._send_json({})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            results = llm.generate(body["prompt"], SamplingParams(max_tokens=body["max_tokens"]))
            self._send_json({"choices": [{"text": result.outputs[0].text} for result in results]})

        def _send_json(self, body):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with LLM(flags.model, **args) as llm, suppress(KeyboardInterrupt):
        HTTPServer((flags.host, flags.port), Handler).serve_forever()


if __name__ == "__main__":
    main()
