"""Stored responses: reading them back, whose they are, and what bounds them."""

import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from openai.types.responses import ResponseItemList

from tests.support.responses import RESPONSES, next_prompt, respond, response_events, said
from tests.support.scripted import ANY_PORTS, saying, scripted_server
from tests.support.web import conforms, error_of, web_client
from truedraft_cluster.api.http.responses import routes
from truedraft_cluster.api.http.responses.items import Item
from truedraft_cluster.api.http.responses.store import ResponseStore
from truedraft_cluster.protocol import limits


def item(text, id_=""):
    return Item("message", id_, (text,))


def assert_unknown(web, response):
    id_, reference = response["id"], {"id": response["output"][0]["id"]}
    for method, path in (("GET", ""), ("GET", "/input_items"), ("DELETE", "")):
        assert id_ in error_of(web.http.request(method, f"{RESPONSES}/{id_}{path}"), 404)["message"]
    error = web.refusal(RESPONSES, input="hi", previous_response_id=id_)
    assert (error["code"], error["param"]) == (
        "previous_response_not_found",
        "previous_response_id",
    )
    assert web.refusal(RESPONSES, 404, input=[reference])["param"] == "input[0]"


def test_a_response_can_be_read_until_it_is_deleted(web):
    first = response_events(web, "one", instructions="Be brief.")[-1]["response"]
    second = respond(web, "two", previous_response_id=first["id"])
    assert web.http.get(f"{RESPONSES}/{first['id']}").json() == first
    assert web.openai.responses.retrieve(second["id"]).output_text == "aé!"
    error_of(web.http.get(f"{RESPONSES}/{first['id']}?stream=true"), 400)

    web.openai.responses.delete(first["id"])

    assert_unknown(web, first)
    respond(web, "three", previous_response_id=second["id"])
    *_, last = (next_prompt(web) for _ in range(3))
    assert last == "".join(f"[user] {n}\n[assistant] aé!\n" for n in ("one", "two", "three"))[:-4]


def test_store_false_keeps_nothing(web):
    assert_unknown(web, respond(web, store=False))


def test_input_items_come_in_pages(parsing):
    call = {"call_id": "c", "name": "add", "id": "same"}
    given = [
        {
            "type": "additional_tools",
            "role": "developer",
            "tools": [{"type": "custom", "name": "a"}],
        },
        said("system", "Be brief."),
        call | {"type": "function_call", "arguments": "{}"},
        call | {"type": "function_call_output", "output": "8"},
        call | {"type": "custom_tool_call", "input": "x"},
        call | {"type": "custom_tool_call_output", "output": "9"},
    ]
    parsing.replica.script = saying("<think>so.</think>Ok")
    id_ = respond(parsing, previous_response_id=respond(parsing, given)["id"])["id"]
    path = f"{RESPONSES}/{id_}/input_items"

    listed = conforms(parsing.http.get(path).json(), ResponseItemList)["data"][::-1]
    paged = parsing.openai.responses.input_items.list(id_, limit=2, order="asc")

    types = [each.get("type", "message") for each in given] + ["reasoning", "message", "message"]
    assert [each["type"] for each in listed] == types
    assert [each.id for each in paged] == [each["id"] for each in listed]
    for name, value in (("limit", "0"), ("limit", "x"), ("order", "up"), ("after", "x")):
        assert error_of(parsing.http.get(path, params={name: value}), 400)["param"] == name


def test_a_tenant_sees_only_its_own():
    with (
        scripted_server(listen=replace(ANY_PORTS, api_keys=("ann", "bob"))) as served,
        web_client(served.server.http_address, headers={"authorization": "Bearer ann"}) as ann,
        web_client(served.server.http_address, headers={"authorization": "Bearer bob"}) as bob,
    ):
        response = respond(ann)

        assert_unknown(bob, response)
        respond(bob, "mine", request_id=response["id"])
        assert ann.http.get(f"{RESPONSES}/{response['id']}").json() == response


def test_a_conversation_that_is_too_large_is_answered_and_displaces_nothing(web, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STORED_BYTES", 10_000)
    small, large = respond(web), respond(web, "a" * 10_000)

    assert (small["store"], large["store"]) == (True, False)
    assert "not stored" in large["warnings"][0]
    assert_unknown(web, large)
    respond(web, previous_response_id=small["id"])


def test_references_cannot_multiply_a_request(web, monkeypatch):
    monkeypatch.setattr(routes, "MAX_BODY_BYTES", 100)
    reference = {"id": respond(web)["output"][0]["id"]}

    assert "by reference" in web.refusal(RESPONSES, input=[reference] * 34)["message"]


def test_a_history_that_is_sent_again_is_held_once_and_counted_truly():
    store, turns = ResponseStore(), 100
    tracemalloc.start()
    for turn in range(turns):
        history = [item(f"{n:1000}", f"m{n}") for n in range(2 * turn + 2)]
        store.put("", str(turn), b"{}", history[:-1], history[-1:])
    del history
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert 2 * turns * 1000 < held < store.size < 2 * turns * 2500


def test_the_tenant_with_the_most_loses_its_least_recently_used(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STORE_BYTES", 100_000)
    store = ResponseStore()

    def put(tenant, id_):
        assert store.put(tenant, id_, b"{}", [item(f"{id_:9000}")], [item("Ok", f"msg_{id_}")])

    for id_ in "abc":
        put("ann", id_)
    for number in range(50):
        put("bob", str(number))
        assert store.get("bob", "0") and (not number or store.item("bob", "msg_1"))
        assert store.size <= 100_000

    assert all(store.get("ann", id_) for id_ in "abc")
    assert store.get("bob", "49") and not store.get("bob", "2") and not store.item("bob", "msg_2")


@pytest.mark.parametrize("seed", range(3))
def test_branches_survive_any_deletion_and_nothing_is_left(monkeypatch, seed):
    monkeypatch.setattr(limits, "MAX_STORE_BYTES", 40_000)
    store, chance, expected = ResponseStore(), random.Random(seed), {}
    for step in range(300):
        id_, other = (str(chance.randrange(30)) for _ in range(2))
        before = expected.get(other, []) + [item(chance.choice("ab"))] * chance.randrange(2)
        output = [item("Ok", f"msg_{step}")] * chance.randrange(2)
        if store.put("", id_, b"{}", before, output):
            expected[id_] = before + output
        if chance.random() < 0.3:
            store.delete("", other)
        for name, items in expected.items():
            assert (stored := store.get("", name)) is None or stored.conversation() == items

    assert store.size > 0
    for name in expected:
        store.delete("", name)
    assert store.size == 0


def test_threads_that_share_a_conversation_leave_nothing_behind():
    store, history = ResponseStore(), [item(str(number)) for number in range(100)]

    def work(id_):
        for length in range(100):
            store.put("", id_, b"{}", history[:length], [item("Ok", f"{id_}{length}")])
            assert (stored := store.get("", id_)) and stored.conversation()[:-1] == history[:length]
            store.delete("", id_)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, "abcd"))
    assert store.size == 0
