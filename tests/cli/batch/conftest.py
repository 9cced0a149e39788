import json
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest

from tests.support.scripted import ScriptedReplica, saying, scripted_server
from truedraft_cli.batch import server as batch_server

_ARRIVALS = count()


def seed_and_prompt(request):
    """The cache hits and the counts of drafts are new every time."""
    text = f"{request.sampling.seed} {bytes(request.prompt_ids).decode()}"
    [update] = saying(text, tokens_per_round=len(text.encode()) + 1)(request)
    drawn = next(_ARRIVALS) + 1
    spec = replace(update.finish.spec, num_correct_drafts=drawn, num_proposed_drafts=3 * drawn)
    return [replace(update, finish=replace(update.finish, cached_tokens=drawn, spec=spec))]


@pytest.fixture(scope="module")
def shared_site():
    with scripted_server(ScriptedReplica(seed_and_prompt, context_length=512)) as site:
        yield site


@pytest.fixture
def site(shared_site, monkeypatch):
    monkeypatch.setattr(batch_server, "PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(shared_site.replica, "script", seed_and_prompt)
    shared_site.replica.arrivals.queue.clear()
    return shared_site


@pytest.fixture
def job(truedraft, site, tmp_path):
    """`run` writes any lines that it is given to `source`, and answers that into `target`."""
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"

    def run(lines=None, *flags, output=target):
        if lines is not None:
            encoded = (x if isinstance(x, bytes) else json.dumps(x).encode() for x in lines)
            source.write_bytes(b"".join(line + b"\n" for line in encoded))
        site.replica.arrivals.queue.clear()
        url = f"http://{site.server.http_address}/v1"
        ran = truedraft("batch", source, "--output", output, "--server", url, *flags)
        # The one-token prompt is how the command asks for the fingerprint.
        ran.sent = [each for each in site.replica.arrivals.queue if each.prompt_ids != (0,)]
        return ran

    def results():
        return [json.loads(line) for line in target.read_text().splitlines()]

    return SimpleNamespace(source=source, target=target, run=run, results=results)
