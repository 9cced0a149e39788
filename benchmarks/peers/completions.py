"""Streamed OpenAI completions, for the engines that are libraries and bring no server.

It runs in those engines' environments too, so it imports nothing from truedraft.
"""

import argparse
import hmac
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any, cast

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

Json = dict[str, Any]
Send = Callable[[str, int], None]
"""Takes new text, and the number of tokens so far."""
_FIELDS = {
    *("model", "prompt", "messages", "max_tokens", "temperature", "top_p", "seed"),
    *("ignore_eos", "stream", "stream_options"),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model")
    parser.add_argument("--name", required=True, help="the model's name in /v1/models")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--context-length", type=int, default=4096)


class Answer:
    """Sends text as soon as a round gives any: stock streamers wait for a word to end."""

    def __init__(self, tokenizer: Tokenizer, limit: int, stops: Container[int], send: Send) -> None:
        self.tokens = 0
        self.stopped = False
        self._tokenizer = tokenizer
        self._decoder = DecodeStream(skip_special_tokens=True)
        self._limit, self._stops, self._send = limit, stops, send

    def add(self, tokens: Iterable[int]) -> None:
        text = ""
        # A speculative round may run past the end of the answer.
        for token in tokens:
            if not self.stopped and self.tokens < self._limit:
                self.tokens += 1
                self.stopped = token in self._stops
                text += self._decoder.step(self._tokenizer, token) or ""
        if text:
            self._send(text, self.tokens)


class Server(HTTPServer, ABC):
    request_queue_size = 256

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.key = os.environ["PEERS_API_KEY"]
        super().__init__((options.host, options.port), Handler)

    @abstractmethod
    def tokenize(self, prompt: str | list[Json]) -> list[int]:
        """Takes raw text, or the messages of a chat."""

    @abstractmethod
    def generate(self, request: Json, prompt: list[int], send: Send) -> Answer:
        """Returns when the answer is complete."""

    def encode(self, request: Json, chat: bool) -> list[int]:
        if unknown := sorted(request.keys() - _FIELDS):
            raise ValueError(f"unsupported fields: {', '.join(unknown)}")
        for field in ("stream", "max_tokens", "messages" if chat else "prompt"):
            if not request.get(field):
                raise ValueError(f"{field} is required")
        given = request["messages" if chat else "prompt"]
        prompt: list[int] = self.tokenize(given) if chat or isinstance(given, str) else given
        if len(prompt) + request["max_tokens"] > self.options.context_length:
            raise ValueError(f"the context holds only {self.options.context_length} tokens")
        return prompt


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        if self.path in ("/health", "/v1/models"):
            model = {"id": cast(Server, self.server).options.name, "object": "model"}
            self._reply(200, {"object": "list", "data": [model]})
        else:
            self._reply(404, {"error": {"message": f"no route {self.path}"}})

    def do_POST(self) -> None:
        server = cast(Server, self.server)
        sent = self.headers.get("Authorization", "")
        if not hmac.compare_digest(sent.encode(), f"Bearer {server.key}".encode()):
            return self._reply(401, {"error": {"message": "the API key is wrong"}})
        chat = self.path == "/v1/chat/completions"
        try:
            request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))))
            if not chat and self.path != "/v1/completions":
                return self._reply(404, {"error": {"message": f"no route {self.path}"}})
            prompt = server.encode(dict(request), chat)
        except (ValueError, TypeError) as error:
            return self._reply(400, {"error": {"message": str(error)}})

        # Every chunk has the usage so far, because with speculation the first has several tokens.
        def send(text: str, tokens: int, finish_reason: str | None = None) -> None:
            content = {"delta": {"content": text}} if chat else {"text": text}
            choice = {"index": 0, "finish_reason": finish_reason, **content}
            usage = {"prompt_tokens": len(prompt), "completion_tokens": tokens}
            usage["total_tokens"] = len(prompt) + tokens
            self._event({"choices": [choice], "usage": usage})

        self._start(200, "text/event-stream")
        answer = server.generate(request, prompt, send)
        send("", answer.tokens, "stop" if answer.stopped else "length")
        self.wfile.write(b"data: [DONE]\n\n")
        return None

    def _start(self, status: int, content_type: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()

    def _reply(self, status: int, body: Json) -> None:
        self._start(status, "application/json")
        self.wfile.write(json.dumps(body).encode())

    def _event(self, body: Json) -> None:
        self.wfile.write(f"data: {json.dumps(body)}\n\n".encode())
