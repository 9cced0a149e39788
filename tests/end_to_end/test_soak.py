"""Many clients on every API of a real server, some of which leave or send nonsense."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import cycle

import psutil
import pytest

import truedraft
from tests.support import dialects, mixed
from tests.support.chat_models import VOCAB_SIZE, save_chat_model
from tests.support.inprocess import inprocess_server
from tests.support.responses import RESPONSES
from tests.support.server import serve, wait_until
from tests.support.tiny import EOS_ID
from tests.support.web import CHAT, COMPLETIONS, GENERATE, HI, MESSAGES, error_of, web_client
from truedraft_cluster.frontend.process_pool import FAST_WORKERS

FULL = 20_000
CLIENTS = 64
CONTEXT = 4096
LONGEST = 500
ENDLESS = {"max_tokens": LONGEST, "ignore_eos": True}
GREETED = [*HI, {"role": "assistant", "content": "Hello"}]
PATHS = (CHAT, COMPLETIONS, MESSAGES, RESPONSES, GENERATE)
BAD_OPTIONS = (
    ("top_p", 1.5),
    ("n", 10**6),
    ("logit_bias", {10**6: 1.0}),
    ("stop_token_ids", [10**6]),
    ("regex", "(unclosed"),
    ("json_schema", {"type": "a horse"}),
)
BAD_FIELDS = {
    CHAT: ({"max_tokens": 10**6}, {"messages": []}, {"tool_choice": "required"}),
    COMPLETIONS: ({"max_tokens": 10**6}, {"prompt": [10**6]}, {"temprature": 1}),
    MESSAGES: (
        {"tool_choice": {"type": "tool", "name": "absent"}},
        {"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]},
        {"output_config": {"format": {"type": "json_schema", "schema": {"type": "a horse"}}}},
    ),
    RESPONSES: (
        {"previous_response_id": "resp_absent"},
        {"input": [{"type": "function_call_output"}]},
        {"text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": "a horse"}}}},
    ),
    GENERATE: ({"input_ids": [1]}, {"temperature": 1}),
}
# Its choices outgrow the KV pool, so that they and their neighbours are preempted.
OVERSIZED = {"prompt": "hi", "n": 16, "max_tokens": CONTEXT // 14, "ignore_eos": True, "seed": 1}
MOST_GROWTH_BYTES = 16 * 2**20


def body_of(path, text, **options):
    if path == GENERATE:
        return {"text": text, "sampling_params": options}
    name = {COMPLETIONS: "prompt", RESPONSES: "input"}.get(path)
    return options | ({name: text} if name else {"messages": [{"role": "user", "content": text}]})


def answered(way, request, expected, client, web):
    assert way(client, web, request) == expected, (way.__name__, request)


def translated(way, stream, request, expected, client, web):
    assert way(web, request, stream) == expected, (way.__name__, stream, request)


def stored(name, stream, request, expected, client, web):
    translated(dialects.responses, stream, request | {"request_id": name}, expected, client, web)


def continued(name, stream, request, expected, client, web):
    """The history that the store supplies is `GREETED`."""
    unthinking = {"chat_template_kwargs": {"enable_thinking": False}}
    web.answer(RESPONSES, input=HI, regex="Hello", request_id=name, **unthinking)
    request = request | {"previous_response_id": name, "store": False}
    translated(dialects.responses, stream, request, expected, client, web)


def refused(option, value, client, web):
    with pytest.raises(truedraft.InvalidRequestError):
        client.generate("hi", **{option: value})


def refused_over_http(path, client, web, **sent):
    response = web.http.post(path, **sent)
    if path == MESSAGES:
        assert response.status_code == 400, response.text
        assert response.json()["error"]["type"] == "invalid_request_error"
    else:
        error_of(response, 400)


def closed(name, client, web):
    with client.stream(name, regex="[a-z]{2000}", n=2) as stream:
        next(stream)


def disconnected(path, name, client, web):
    limit = {"max_new_tokens": LONGEST} if path == GENERATE else {"max_tokens": LONGEST}
    body = body_of(path, name, ignore_eos=True, **limit) | {"stream": True}
    with web.http.stream("POST", path, json=body) as response:
        assert response.status_code == 200
        next(response.iter_lines())


def timed_out(name, client, web):
    with suppress(truedraft.DeadlineExceededError):
        client.generate(name, timeout=0.02, **ENDLESS)


def aborted(name, client, web):
    stream = client.stream(name, request_id=name, **ENDLESS)
    next(stream)
    found = client.abort(name)
    *_, last = stream
    assert last.completion.finish_reason in (("abort", "length") if found else ("length",))


def bad_task(rng, name):
    option, value = rng.choice(BAD_OPTIONS)
    if (path := rng.choice([None, *PATHS])) is None:
        return partial(refused, option, value)
    ways = (
        {"json": body_of(path, name, **{option: value})},
        {"json": body_of(path, name) | rng.choice(BAD_FIELDS[path])},
        # A stream of Responses would tell of this in an event.
        {"json": body_of(path, name + "." * CONTEXT) | {"stream": path != RESPONSES}},
        {"content": f'{{"model": "{name}'},
    )
    return partial(refused_over_http, path, **rng.choice(ways))


def leaving_task(rng, name):
    if rng.random() < 0.5:
        return partial(disconnected, rng.choice(PATHS), name)
    return partial(rng.choice([closed, timed_out, aborted]), name)


class Case:
    """A random request, with the answers that it gets alone from plain decoding."""

    def __init__(self, rng, client, web):
        request = mixed.random_request(rng, range(EOS_ID, VOCAB_SIZE), reasons=True)
        # Most chats go to the two APIs that take nothing else.
        self._is_chat = "messages" in request
        self._way = rng.choice(list(mixed.WAYS))
        if rng.random() < (0.8 if self._is_chat else 0.2):
            request, self._way = dialects.common_part(request), None
        self._unstopped = client.generate(**request)
        self._request = request = request | mixed.random_stops(rng, self._unstopped)
        self._continues = not self._way and self._is_chat and rng.random() < 0.1
        if self._continues:
            request = request | {"messages": GREETED + request["messages"]}
        if self._way:
            self._expected = mixed.WAYS[self._way](client, web, request)
        else:
            self._expected = dialects.gist(client.generate(**request))

    def task(self, rng, name):
        """Each differs from the others in ways that must not change the answer."""
        request = self._request | mixed.random_drafting(rng, self._unstopped)
        if rng.random() < 0.5:
            request["cache_salt"] = name
        if self._way:
            return partial(answered, self._way, request, self._expected)
        request.pop("prediction", None)
        if self._continues:
            asking = continued, name
        elif self._is_chat:
            asking = rng.choice([(translated, dialects.messages), (stored, name)])
        else:
            asking = translated, dialects.generate
        return partial(*asking, rng.random() < 0.5, request, self._expected)


def draw_tasks(count, case_count, target):
    """A fifth are bad, and a tenth leave early. Answering every good one alone would take long."""
    rng = random.Random(case_count)
    with (
        inprocess_server(target, prefix_cache=False) as plain,
        web_client(plain.server.http_address) as web,
    ):
        cases = cycle([Case(rng, plain.client, web) for _ in range(case_count)])
        tasks = []
        if count == FULL:
            expected = mixed.grpc_unary(plain.client, web, OVERSIZED)
            tasks += [partial(answered, mixed.grpc_unary, OVERSIZED, expected)] * 8
    kinds = [bad_task] * 2 + [leaving_task] + [lambda *both: next(cases).task(*both)] * 7
    tasks += [kinds[index % len(kinds)](rng, f"request-{index}") for index in range(count)]
    rng.shuffle(tasks)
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


def empty_the_store(server, tasks):
    """It may grow up to its limit, which would hide a leak."""
    with web_client(server.http_address) as web:
        for task in tasks:
            if task.func in (stored, continued):
                assert web.http.delete(f"{RESPONSES}/{task.args[0]}").status_code == 200


def anonymous_bytes(server):
    """Pages of files are left out: whether they are private depends on what else is running."""
    root = psutil.Process(server.process.pid)
    processes = (root, *root.children(recursive=True))
    return {p: sum(each.anonymous for each in p.memory_maps()) for p in processes}


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("count", "case_count"), [(200, 70), pytest.param(FULL, 1000, marks=pytest.mark.full)]
)
def test_a_crowd_gets_its_solo_answers_and_leaves_nothing_behind(count, case_count, tmp_path):
    geometry = {"num_hidden_layers": 2, "max_position_embeddings": CONTEXT}
    target = save_chat_model(tmp_path / "target", **geometry)
    # Blunter norms make some drafts right and some wrong.
    drafter = save_chat_model(tmp_path / "drafter", rms_norm_eps=0.1, **geometry)
    tasks = draw_tasks(count, case_count, target)
    engine = ("--model", target, "--draft", drafter, "--threads", 1)
    with serve(*engine, "--kv-cache-tokens", CONTEXT, "--max-running-requests", 48) as server:
        held = []
        for quarter in (tasks[start::4] for start in range(4)):
            run_tasks(server, quarter)
            empty_the_store(server, quarter)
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
    if count == FULL:  # A short run is all warm-up.
        assert preemptions > 0
        # The pools for prompts and for grammars start a worker only when they need one.
        assert len(held[-1]) - len(held[1]) <= 2 * FAST_WORKERS
        first = held[3] | held[2] | held[1]
        assert sum(size - first[p] for p, size in held[-1].items()) < MOST_GROWTH_BYTES
