"""What a page in a browser can do with a server on the same machine."""

from contextlib import contextmanager
from dataclasses import replace

import grpc
import pytest

from tests.support.scripted import ANY_PORTS, scripted_server
from tests.support.web import CHAT, COMPLETIONS, GENERATE, error_of, web_client
from truedraft_cluster.api.auth import Access

APP = "https://app.example"
BODY = b'{"prompt": "hi"}'
ROUTES = [
    *(("POST", path) for path in (CHAT, COMPLETIONS, GENERATE, "/abort_request")),
    *(("GET", path) for path in ("/v1/models", "/metrics", "/health", "/live")),
]


@contextmanager
def serving(**listen):
    with (
        scripted_server(listen=replace(ANY_PORTS, **listen)) as served,
        web_client(served.server.http_address) as web,
    ):
        yield web


def complete(web, **headers):
    return web.http.post(COMPLETIONS, content=BODY, headers=headers)


def preflight(web, origin):
    asked = {"method": "POST", "headers": "authorization,x-stainless-os"}
    headers = {f"access-control-request-{name}": value for name, value in asked.items()}
    return web.http.options(CHAT, headers={"origin": origin, **headers})


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "evil.example", "origin": "http://evil.example"},
        *({"host": name} for name in ("evil.example:8000", "localhost.evil.example", "", "[::1")),
        *({"host": name} for name in ("127.0.0.1.evil.example", "evil.example@localhost")),
        *({"origin": page} for page in (APP, "null", "", "http://localhost.evil.example:80")),
        *({"origin": page} for page in ("http://192.0.2.1", "file://", "http://localhost@evil")),
    ],
    ids=str,
)
def test_a_foreign_page_is_refused_on_every_route(web, headers):
    for method, path in ROUTES:
        sent = headers | {"content-type": "text/plain"}
        response = web.http.request(method, path, content=BODY, headers=sent)

        assert "--allowed-" in error_of(response, 403)["message"]
    assert web.replica.arrivals.empty()


@pytest.mark.parametrize(
    "name", ["localhost", "LocalHost.:1", "127.0.0.1:8000", "127.8.9.1", "[::1]:80", "a.localhost"]
)
def test_local_clients_and_pages_are_served(web, name):
    response = complete(web, host=name, origin=f"http://{name}")

    assert response.status_code == 200
    assert "access-control-allow-origin" not in response.headers


def test_a_foreign_page_cannot_use_the_grpc_port_either(plain_server):
    with grpc.insecure_channel(plain_server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        info = channel.unary_unary("/truedraft.v1.GenerationService/GetServerInfo")
        with pytest.raises(grpc.RpcError) as refusal:
            info(b"", metadata=[("origin", APP)])

    assert refusal.value.code() == grpc.StatusCode.PERMISSION_DENIED


def test_allowed_hosts_and_origins_open_only_what_they_name():
    with serving(allowed_hosts=("llm.example",), allowed_origins=(APP,)) as web:
        assert complete(web, host="LLM.example:443", origin="https://llm.example").is_success
        assert complete(web, origin=APP).headers["access-control-allow-origin"] == APP
        assert complete(web, host="app.example", origin=APP).status_code == 403
        assert preflight(web, f"{APP}:8443").status_code == 403


def test_beyond_loopback_probes_may_call_a_named_server_by_its_address():
    access = Access(replace(ANY_PORTS, host="0.0.0.0", allowed_hosts=("llm.example",)), "0.0.0.0")

    assert all(map(access.knows_host, ("192.0.2.7:8000", "[2001:db8::7]:8000", "llm.example")))
    assert not any(map(access.knows_host, ("evil.example", "192.0.2.7.evil.example", "")))
    assert not access.admits_origin("http://192.0.2.7")


def test_allowing_every_host_allows_no_page():
    with serving(allowed_hosts=("*",)) as web:
        assert complete(web, host="any.example").status_code == 200
        assert complete(web, host="any.example", origin="http://any.example").status_code == 403


@pytest.mark.parametrize("allowed", [APP, "*"])
def test_an_allowed_page_can_send_the_key_and_read_every_answer(allowed):
    with serving(api_keys=("k",), allowed_origins=(allowed,)) as web:
        asked = preflight(web, APP)
        assert "authorization" in asked.headers["access-control-allow-headers"]
        web.http.headers.update({"origin": APP, "host": "llm.example"})
        responses = [asked, complete(web)]
        web.http.headers["authorization"] = "Bearer k"
        responses += [web.post(COMPLETIONS, prompt="hi", stream=True), web.post(COMPLETIONS)]

    assert [each.status_code for each in responses] == [200, 401, 200, 400]
    assert {each.headers["access-control-allow-origin"] for each in responses} == {allowed}
