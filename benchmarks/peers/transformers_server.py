"""Serves transformers' `generate` as streamed OpenAI completions, one request at a time."""

import argparse
import hmac
import json
import os
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any, cast

import torch
from tokenizers.decoders import DecodeStream
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.generation.streamers import BaseStreamer

Json = dict[str, Any]
Send = Callable[[str, int], None]
"""Takes new text, and the number of tokens so far."""
_FIELDS = {
    *("model", "prompt", "messages", "max_tokens", "temperature", "top_p", "seed"),
    *("ignore_eos", "stream", "stream_options"),
}


class Answer(BaseStreamer):
    """Sends text as soon as a round gives any: the stock streamer waits for a word to end."""

    def __init__(self, tokenizer: Any, limit: int, stops: list[int], send: Send) -> None:
        self.tokens = 0
        self.stopped = False
        self._backend = tokenizer.backend_tokenizer
        self._decoder = DecodeStream(skip_special_tokens=True)
        self._limit, self._stops, self._send = limit, stops, send
        self._saw_prompt = False

    def put(self, value: torch.Tensor) -> None:
        if not self._saw_prompt:
            self._saw_prompt = True
            return
        text = ""
        # A speculative round may run past the end of the answer.
        for token in value.flatten().tolist():
            if not self.stopped and self.tokens < self._limit:
                self.tokens += 1
                self.stopped = token in self._stops
                text += self._decoder.step(self._backend, token) or ""
        if text:
            self._send(text, self.tokens)

    def end(self) -> None:
        """Nothing is held back."""


class Server(HTTPServer):
    request_queue_size = 256

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.key = os.environ["PEERS_API_KEY"]
        self.tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
        self.model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
        self.speculation: Json = {}
        if options.assistant:
            dtype = options.assistant_dtype or options.dtype
            assistant: Any = AutoModelForCausalLM.from_pretrained(options.assistant, dtype=dtype)
            assistant.generation_config.num_assistant_tokens = options.assistant_tokens
            assistant.generation_config.assistant_confidence_threshold = options.confidence
            self.speculation = {"assistant_model": assistant}
        elif options.lookup_tokens:
            self.speculation = {
                "prompt_lookup_num_tokens": options.lookup_tokens,
                "max_matching_ngram_size": options.lookup_match,
            }
        super().__init__((options.host, options.port), Handler)

    def encode(self, request: Json, chat: bool) -> list[int]:
        if unknown := sorted(request.keys() - _FIELDS):
            raise ValueError(f"unsupported fields: {', '.join(unknown)}")
        for field in ("stream", "max_tokens", "messages" if chat else "prompt"):
            if not request.get(field):
                raise ValueError(f"{field} is required")
        if chat:
            encoded = self.tokenizer.apply_chat_template(
                request["messages"], add_generation_prompt=True, return_dict=True
            )
        else:
            encoded = self.tokenizer(request["prompt"])
        prompt: list[int] = encoded["input_ids"]
        if len(prompt) + request["max_tokens"] > self.options.context_length:
            raise ValueError(f"the context holds only {self.options.context_length} tokens")
        return prompt

    def generate(self, request: Json, prompt: list[int], send: Send) -> Answer:
        eos = self.model.generation_config.eos_token_id
        stops = [] if request.get("ignore_eos") else eos if isinstance(eos, list) else [eos]
        sampling: Json = {"do_sample": False}
        if temperature := float(request.get("temperature", 1)):
            top_p = request.get("top_p", 1.0)
            sampling = {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": top_p}
        if request.get("seed") is not None:
            torch.manual_seed(request["seed"])
        answer = Answer(self.tokenizer, request["max_tokens"], stops, send)
        ids = torch.tensor([prompt])
        with torch.inference_mode():
            self.model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=request["max_tokens"],
                # Left unset, the checkpoint's own would apply, so name one that never comes.
                eos_token_id=stops or [self.model.config.vocab_size],
                streamer=answer,
                **sampling,
                **self.speculation,
            )
        return answer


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--name", required=True, help="the model's name in /v1/models")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--context-length", type=int, default=4096)
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--assistant", help="the drafter's folder")
    kind.add_argument("--lookup-tokens", type=int, help="tokens that prompt lookup drafts")
    parser.add_argument("--assistant-dtype", help="default: the target's")
    parser.add_argument("--assistant-tokens", type=int, default=20, help="the longest draft")
    parser.add_argument("--confidence", type=float, default=0.4, help="drafting stops below it")
    parser.add_argument("--lookup-match", type=int, default=2, help="the longest n-gram to match")
    Server(parser.parse_args()).serve_forever()


if __name__ == "__main__":
    main()
