import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class OpenAiHandler(BaseHTTPRequestHandler):
    """Says the prompt back, a word a token."""

    protocol_version = "HTTP/1.1"

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.server.gets.append(self.path)
        if self.path == "/moved":
            return self.reply(307, [], Location="/v1/models")
        if self.path != "/v1/models":
            return self.reply(404, ["no such\npage"])
        models = [{"id": name, "owned_by": self.server.owner} for name in self.server.models]
        return self.reply(200, [json.dumps({"data": models})])

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        prompt = body.get("prompt") or body["messages"][-1]["content"]
        if prompt == "refuse":
            return self.reply(400, ['{"error": "too long"}'])
        first, *others = prompt.split()
        words = [first, *(f" {word}" for word in others)]
        choices = [{"text": w} if "prompt" in body else {"delta": {"content": w}} for w in words]
        events = [{"choices": [each]} for each in [*choices, {"finish_reason": "length"}]]
        usage = {"completion_tokens": len(words), "prompt_tokens": 7}
        details = {"cached_tokens": self.server.cached_tokens}
        events.append({"usage": {**usage, "prompt_tokens_details": details}})
        lines = [f"data: {json.dumps(event)}\r\n\r\n" for event in events]
        stream = "".join([": a comment\n\n", *lines, "data: [DONE]\n\n"])
        if prompt == "wait for it":
            return self.reply(200, self.after_the_first_is_timed(lines))
        if prompt == "hang up":
            return self.reply(200, lines[:1], end=False)
        return self.reply(200, [stream[start : start + 25] for start in range(0, len(stream), 25)])

    def after_the_first_is_timed(self, lines):
        yield lines[0]
        if self.server.first_event_timed.wait(60):
            yield from lines[1:]

    def reply(self, status, pieces, end=True, **headers):
        self.send_response(status)
        kind = "text/event-stream" if self.command == "POST" else "application/json"
        for name, value in {"Content-Type": kind, **headers}.items():
            self.send_header(name, value)
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Connection", "close")
        self.end_headers()
        for data in map(str.encode, itertools.chain(pieces, [""] * end)):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))


@pytest.fixture
def openai():
    with ThreadingHTTPServer(("127.0.0.1", 0), OpenAiHandler) as server:
        server.models, server.requests, server.gets = ["echo"], [], []
        server.owner, server.cached_tokens = "somebody", 0
        server.first_event_timed = threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "sums.jsonl"
    records = [
        {"prompt": "it makes 1,200.", "answer": 1200},
        {"prompt": "3 or rather 4", "answer": "3"},
        {"messages": [{"role": "user", "content": "nothing to score"}]},
    ]
    path.write_text("\n".join(map(json.dumps, records)))
    return path
