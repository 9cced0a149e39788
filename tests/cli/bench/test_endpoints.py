import itertools
import json

import pytest

from tests.support.coordinator import make_coordinator, make_request, run_requests
from tests.support.fake_ranks import FakeRanks
from truedraft_cli.bench.endpoints import (
    GrpcEndpoint,
    OpenAiEndpoint,
    difference,
    get,
    parse_counters,
    read_answer,
    read_counters,
)
from truedraft_cli.flags.sampling import Settings
from truedraft_cli.output import CommandError
from truedraft_workers.protocol.rank_config import Limits

USAGE = {"choices": [], "usage": {"completion_tokens": 9, "prompt_tokens": 4}}


def delta(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}


def read(*events):
    """An event a second."""
    return read_answer("URL", enumerate(map(json.dumps, events)))


A, B = delta(content="a"), delta(content="b")


@pytest.mark.parametrize(
    ("events", "times"),
    [
        ([delta(role="assistant", content=""), A, delta("length", content="b")], (1, 2)),
        ([A, B, delta("stop")], (0, 1, 2)),
        ([A, B, delta("length")], (0, 2)),
        ([delta(content="ab"), delta("stop")], (0,)),
        ([delta(reasoning_content="hm"), A, delta("stop", content="b")], (0, 1, 2)),
    ],
)
def test_only_chunks_that_stand_for_tokens_are_timed(events, times):
    answer = read(*events, USAGE)
    assert (answer.chunk_seconds, answer.text, answer.tokens) == (times, "ab", 9)


def test_usage_in_the_first_chunk_gives_its_size():
    first = {**A, "usage": {"completion_tokens": 3}}
    assert read(first, delta("stop", content="b"), USAGE).decode_speed == 6


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        ([A, delta("stop")], "did not report usage"),
        ([A, USAGE], "to its end"),
        ([A, {"error": {"message": "out of memory"}}], "out of memory"),
        ([["a"]], "malformed chunk"),
        ([delta(content=5)], "malformed chunk"),
    ],
)
def test_a_bad_stream_is_an_error(events, cause):
    with pytest.raises(CommandError, match=cause):
        read(*events)


def test_grpc_chunks_are_timed_by_the_clients_clock(client):
    answer = GrpcEndpoint(client, None).ask("abc", Settings(), itertools.count(5).__next__)
    assert (answer.chunk_seconds, answer.token_ids) == ((5, 6, 7), (65, 66, 67))


def test_an_event_is_timed_when_it_arrives_and_not_when_the_answer_ends(openai):
    """The server sends the rest of the stream only after the client has read its clock."""

    def elapsed():
        openai.first_event_timed.set()
        return next(seconds)

    seconds = itertools.count()
    answer = OpenAiEndpoint(openai.url, None, {}, None).ask("wait for it", Settings(), elapsed)
    assert (answer.text, answer.chunk_seconds) == ("wait for it", (0, 1, 3))


def test_no_proxy_is_used_and_no_redirect_is_followed(openai, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    # As a proxy, the mock would be sent the whole URL in place of a path.
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, openai.url)
    with pytest.raises(CommandError, match="answered 307"):
        get(f"{openai.url}/moved", "sesame")
    assert openai.gets == ["/moved"]


def test_counters_leave_out_the_rounds_of_prefill():
    limits = Limits(context_length=128, sequences=1, width=3, prefill_tokens=8, pages=8)
    ranks = FakeRanks(limits)
    coordinator = make_coordinator(
        ranks, limits, has_drafter=True, clock=lambda: 0.04 * len(ranks.plans)
    )
    before = parse_counters(coordinator.metrics.render().decode())
    run_requests(coordinator, [make_request("a", range(40), 1 + 4 * 2)])
    change = difference(parse_counters(coordinator.metrics.render().decode()), before)
    assert (len(ranks.plans), change.rounds, change.proposed_by_position) == (7, 2, (2, 2, 2))
    seconds = (change.draft_seconds, change.verify_seconds, change.round_seconds)
    assert seconds == pytest.approx((0.02, 0.04, 0.08))


@pytest.mark.parametrize(
    ("path", "cause"), [("/metrics", "404: no such page"), ("/v1/models", "Prometheus")]
)
def test_a_wrong_metrics_url_is_an_error(openai, path, cause):
    with pytest.raises(CommandError, match=cause):
        read_counters(openai.url + path)
