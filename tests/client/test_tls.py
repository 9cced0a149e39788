from dataclasses import replace

import pytest

import truedraft
from tests.support.scripted import ANY_PORTS, scripted_server
from tests.support.tls import make_tls


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """The address, and the authority's path."""
    tls, authority = make_tls(tmp_path_factory.mktemp("tls"))
    with scripted_server(listen=replace(ANY_PORTS, api_keys=("key",), tls=tls)) as served:
        yield served.address, authority


def test_a_client_with_the_authority_and_the_key_is_served(secured, connect):
    address, authority = secured

    for roots in (authority, str(authority), authority.read_bytes()):
        client = connect(address, api_key="key", root_certificates=roots)
        assert client.generate("hi").text == "aé!"
        assert list(client.stream("hi"))[-1].completion.text == "aé!"
    with pytest.raises(truedraft.AuthenticationError):
        connect(address, api_key="other", tls=True, root_certificates=authority).info()


def test_nobody_talks_without_tls_or_without_trust(secured, connect, tmp_path):
    _, stranger = make_tls(tmp_path)

    for options in ({}, {"tls": True}, {"root_certificates": stranger}):
        with pytest.raises(truedraft.UnavailableError):
            connect(secured[0], api_key="key", max_retries=0, **options).info()


def test_a_client_that_asks_for_tls_never_falls_back(served, connect):
    with pytest.raises(truedraft.UnavailableError):
        connect(served.address, tls=True, max_retries=0).info()
