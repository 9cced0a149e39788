"""Serves OpenVINO GenAI's continuous batching as streamed OpenAI completions."""

import argparse
import itertools
import queue
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from socketserver import ThreadingMixIn
from typing import Any

import numpy as np
import openvino
import openvino_genai
from tokenizers import Tokenizer

from benchmarks.peers import completions
from benchmarks.peers.completions import Answer, Json, Send


@dataclass
class Request:
    prompt: list[int]
    config: Any
    answer: Answer
    done: threading.Event = field(default_factory=threading.Event)


class Server(ThreadingMixIn, completions.Server):
    daemon_threads = True

    def __init__(self, options: argparse.Namespace) -> None:
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.enable_prefix_caching = False
        scheduler.max_num_batched_tokens = options.batched_tokens
        scheduler.cache_size = options.cache_gb
        properties = {"INFERENCE_NUM_THREADS": options.threads}
        properties |= dict(each.split("=", 1) for each in options.property)
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(
            options.model, scheduler, "CPU", properties
        )
        self._stops = self._pipeline.get_config().stop_token_ids
        self._tokenizer = Tokenizer.from_file(str(Path(options.model) / "tokenizer.json"))
        self._waiting: queue.SimpleQueue[Request] = queue.SimpleQueue()
        super().__init__(options)

    def tokenize(self, prompt: str | list[Json]) -> list[int]:
        if isinstance(prompt, str):
            return list(self._tokenizer.encode(prompt).ids)
        text = self._pipeline.get_tokenizer().apply_chat_template(prompt, True)
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def generate(self, request: Json, prompt: list[int], send: Send) -> Answer:
        stops = set() if request.get("ignore_eos") else self._stops
        config = openvino_genai.GenerationConfig(
            max_new_tokens=request["max_tokens"], stop_token_ids=stops, ignore_eos=not stops
        )
        if temperature := float(request.get("temperature", 1)):
            config.do_sample, config.temperature = True, temperature
            config.top_p, config.rng_seed = request.get("top_p", 1.0), request.get("seed") or 0
        own = Request(prompt, config, Answer(self._tokenizer, request["max_tokens"], stops, send))
        self._waiting.put(own)
        own.done.wait()
        return own.answer

    def run_steps(self) -> None:
        running: list[tuple[Any, Request]] = []
        ids = itertools.count()
        while True:
            while not (running and self._waiting.empty()):
                request = self._waiting.get()
                prompt = openvino.Tensor(np.array([request.prompt], dtype=np.int64))
                handle = self._pipeline.add_request(next(ids), prompt, request.config)
                running.append((handle, request))
            self._pipeline.step()
            for handle, request in running:
                while handle.can_read():
                    for output in handle.read().values():
                        with suppress(ConnectionError):  # Its client has left.
                            request.answer.add(output.generated_ids)
                if handle.get_status() != openvino_genai.GenerationStatus.RUNNING:
                    request.done.set()
            running = [(handle, each) for handle, each in running if not each.done.is_set()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    completions.add_options(parser)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--batched-tokens", type=int, default=512, help="the most in a step")
    parser.add_argument("--cache-gb", type=int, default=1, help="the size of the KV cache")
    parser.add_argument("--property", action="append", default=[], metavar="NAME=VALUE")
    server = Server(parser.parse_args())
    threading.Thread(target=server.serve_forever, daemon=True).start()
    server.run_steps()


if __name__ == "__main__":
    main()
