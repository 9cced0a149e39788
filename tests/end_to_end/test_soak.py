"""Many clients at once, some of which leave or send nonsense, against a real server."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import psutil
import pytest

import truedraft
from tests.support import mixed
from tests.support.inprocess import inprocess_server
from tests.support.server import serve, wait_until
from tests.support.tiny import EOS_ID
from tests.support.web import COMPLETIONS, error_of, web_client
from truedraft_cluster.frontend.process_pool import FAST_WORKERS

CLIENTS = 64
CONTEXT = 512
ENDLESS = {"max_tokens": CONTEXT - 20, "ignore_eos": True}
BAD_OPTIONS = (
    {"top_p": 1.5},
    {"n": 10**6},
    {"max_tokens": 10**6},
    {"logit_bias": {10**6: 1.0}},
    {"regex": "(unclosed"},
    {"json_schema": {"type": "a horse"}},
)
MOST_GROWTH_BYTES = 16 * 2**20


def good(way, request, expected, client, web):
    assert way(client, web, request) == expected, (way.__name__, request)


def refused(options, client, web):
    with pytest.raises(truedraft.InvalidRequestError):
        client.generate("hi", **options)


def refused_over_http(options, client, web):
    error_of(web.post(COMPLETIONS, prompt="hi", **options), 400)


def malformed(name, client, web):
    error_of(web.http.post(COMPLETIONS, content=f'{{"prompt": "{name}'), 400)


def closed(name, client, web):
    with client.stream(name, regex="[a-z]{2000}", n=2) as stream:
        next(stream)


def disconnected(name, client, web):
    with web.http.stream("POST", COMPLETIONS, json={"prompt": name, "stream": True} | ENDLESS) as r:
        next(r.iter_lines())


def timed_out(name, client, web):
    with suppress(truedraft.DeadlineExceededError):
        client.generate(name, timeout=0.02, **ENDLESS)


def aborted(name, client, web):
    stream = client.stream(name, request_id=name, **ENDLESS)
    next(stream)
    found = client.abort(name)
    *_, last = stream
    assert last.completion.finish_reason in (("abort", "length") if found else ("length",))


def draw_tasks(count, target):
    """Each good request comes with the answer that it gets alone, from plain decoding."""
    rng, tasks = random.Random(count), []
    with (
        inprocess_server(target, context_length=CONTEXT, prefix_cache=False) as plain,
        web_client(plain.server.http_address) as web,
    ):
        for index in range(count):
            if (kind := rng.random()) < 0.1:
                tasks.append(
                    partial(rng.choice([refused, refused_over_http]), rng.choice(BAD_OPTIONS))
                )
            elif kind < 0.25:
                ending = rng.choice([closed, disconnected, timed_out, aborted, malformed])
                tasks.append(partial(ending, f"request-{index}"))
            else:
                request, way = mixed.random_request(rng, [EOS_ID]), rng.choice(list(mixed.WAYS))
                unstopped = plain.client.generate(**request)
                request |= mixed.random_stops(rng, unstopped)
                expected = mixed.WAYS[way](plain.client, web, request)
                request |= mixed.random_drafting(rng, unstopped)
                tasks.append(partial(good, way, request, expected))
    return tasks


def run_tasks(server, tasks):
    """Returns once the server is idle again."""
    pending = iter(tasks)

    def act_as_client(_):
        with server.client() as client, web_client(server.http_address) as web:
            for task in pending:
                task(client, web)

    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(act_as_client, range(CLIENTS)))
    for gauge in ("running_requests", "queued_requests"):
        wait_until(lambda gauge=gauge: server.metric(f"truedraft_{gauge}") == 0)


def anonymous_bytes(server):
    """Pages of files are left out: whether they are private depends on what else is running."""
    root = psutil.Process(server.process.pid)
    processes = (root, *root.children(recursive=True))
    return {p: sum(each.anonymous for each in p.memory_maps()) for p in processes}


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("count", [200, pytest.param(2000, marks=pytest.mark.full)])
def test_a_crowd_gets_its_solo_answers_and_leaves_nothing_behind(target, drafter, count):
    tasks = draw_tasks(count, target)
    engine = ("--model", target, "--draft", drafter, "--kv-cache-tokens", CONTEXT)
    with serve(*engine, "--context-length", CONTEXT, "--max-running-requests", 24) as server:
        held = []
        for quarter in range(4):
            run_tasks(server, tasks[quarter * count // 4 : (quarter + 1) * count // 4])
            assert server.metric("truedraft_kv_cache_used_tokens") == 0
            held.append(anonymous_bytes(server))
        print(Counter(task.func.__name__ for task in tasks))
        print("MiB after each quarter:", [sum(each.values()) >> 20 for each in held])
        print({p.name(): [each.get(p, 0) >> 20 for each in held] for p in held[-1]})
        for name in ("spec_accepted_drafts", "cached_prompt_tokens"):
            assert server.metric(f"truedraft_{name}_total") > 0
        assert server.metric("truedraft_finished_requests_total", reason="cancelled") > 0
        assert server.metric("truedraft_finished_requests_total", reason="error") == 0
        preemptions = server.metric("truedraft_preemptions_total")
        # This needs every page of both pools, so it would wait for ever on one that had leaked.
        with server.client() as client:
            client.generate(
                token_ids=[1] * (CONTEXT - 4), max_tokens=4, ignore_eos=True, timeout=120
            )
    assert [line for line in server.log if "rror" in line or "Traceback" in line] == []
    if count >= 2000:  # A short run is all warm-up.
        assert preemptions > 0
        # The pools for prompts and for grammars start a worker only when they need one.
        assert len(held[-1]) - len(held[1]) <= 2 * FAST_WORKERS
        first = held[3] | held[2] | held[1]
        assert sum(size - first[p] for p, size in held[-1].items()) < MOST_GROWTH_BYTES
