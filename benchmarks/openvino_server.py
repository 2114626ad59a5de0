"""OpenVINO GenAI behind as much of the OpenAI API as peers.py uses, since it has no server.

Run it with the Python of an environment that has openvino-genai, and not openvino-telemetry. MODEL
is a GGUF file, or a directory from `optimum-cli export openvino`. Chunks carry no text, so OpenVINO
is spared detokenizing.
"""

import argparse
import itertools
import json
import queue
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai
from openvino_genai.py_openvino_genai import GenerationHandle

KV_CACHE_GB = 4


@dataclass
class Job:
    """A request on its way through the pipeline."""

    body: dict[str, Any]
    num_prompt_tokens: int = 0
    # How many tokens each step added, and then None.
    progress: queue.SimpleQueue[int | None] = field(default_factory=queue.SimpleQueue)


class Engine:
    """Steps a continuous batching pipeline, on one thread."""

    def __init__(self, model: str, num_draft_tokens: int, max_ngram_size: int) -> None:
        self.jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._num_draft_tokens = num_draft_tokens
        self._max_ngram_size = max_ngram_size
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size = KV_CACHE_GB
        scheduler.enable_prefix_caching = True
        properties = {"prompt_lookup": True} if num_draft_tokens else {}
        self._pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)
        self._tokenizer = self._pipeline.get_tokenizer()
        self._request_ids = itertools.count()

    def run(self) -> None:
        running: list[tuple[Job, GenerationHandle]] = []
        while True:
            while not (running and self.jobs.empty()):
                job = self.jobs.get()
                running.append((job, self._start(job)))
            self._pipeline.step()
            for job, handle in list(running):
                while handle.can_read():
                    if count := sum(len(each.generated_ids) for each in handle.read().values()):
                        job.progress.put(count)
                if handle.get_status() != genai.GenerationStatus.RUNNING:
                    job.progress.put(None)
                    running.remove((job, handle))

    def _start(self, job: Job) -> GenerationHandle:
        body = job.body
        config = self._pipeline.get_config()
        config.max_new_tokens = body.get("max_tokens") or body["max_completion_tokens"]
        config.ignore_eos = body.get("ignore_eos", False)
        config.stop_token_ids = {self._tokenizer.get_eos_token_id()}
        config.do_sample = body["temperature"] > 0
        if config.do_sample:
            config.temperature, config.top_k = body["temperature"], body["top_k"]
            config.top_p = body["top_p"]
        if self._num_draft_tokens:
            config.num_assistant_tokens = self._num_draft_tokens
            config.max_ngram_size = self._max_ngram_size
        if response_format := body.get("response_format"):
            schema = json.dumps(response_format["json_schema"]["schema"])
            config.structured_output_config = genai.StructuredOutputConfig(json_schema=schema)
        if "messages" in body:
            text = self._tokenizer.apply_chat_template(body["messages"], True)
            input_ids = self._tokenizer.encode(text, add_special_tokens=False).input_ids
        else:
            input_ids = ov.Tensor(np.array([body["prompt"]], np.int64))
        job.num_prompt_tokens = input_ids.size
        return self._pipeline.add_request(next(self._request_ids), input_ids, config)


class Handler(BaseHTTPRequestHandler):
    engine: Engine

    def do_GET(self) -> None:
        """Answer both /health and /v1/models."""
        self._begin("application/json")
        self.wfile.write(json.dumps({"data": [{"id": "openvino"}]}).encode())

    def do_POST(self) -> None:
        job = Job(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.engine.jobs.put(job)
        self._begin("text/event-stream")
        num_tokens = 0
        while count := job.progress.get():
            num_tokens += count
            self._send({"choices": [{"text": ""}]})
        usage = {"prompt_tokens": job.num_prompt_tokens, "completion_tokens": num_tokens}
        self._send({"choices": [], "usage": usage})
        self.wfile.write(b"data: [DONE]\n\n")

    def _begin(self, content_type: str) -> None:
        self.send_response_only(200)
        self.send_header("Content-Type", content_type)
        self.end_headers()

    def _send(self, chunk: dict[str, Any]) -> None:
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--draft-tokens", type=int, default=0, help="turns prompt lookup on")
    parser.add_argument("--max-ngram-size", type=int, default=3)
    options = parser.parse_args()
    Handler.engine = Engine(options.model, options.draft_tokens, options.max_ngram_size)
    ThreadingHTTPServer.request_queue_size = 128
    server = ThreadingHTTPServer(("127.0.0.1", options.port), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    Handler.engine.run()


if __name__ == "__main__":
    main()
