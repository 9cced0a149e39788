import logging
from contextlib import contextmanager

import pytest

from tests.support.scripted import ScriptedReplica, answer, scripted_server
from tests.support.web import web_client
from truedraft_cluster.config import ServiceOptions

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{{ mood }}"
    "{% for message in messages %}{{ message | tojson }}\n{% endfor %}"
)


@contextmanager
def _scripted(**options):
    with scripted_server(ScriptedReplica(context_length=2**17), **options) as served:
        yield served


def _fresh_client(served):
    """Tests share a server, so each starts it with an empty record."""
    served.replica.script = answer
    for record in (served.replica.arrivals, served.replica.cancellations):
        record.queue.clear()
    with web_client(served.server.http_address) as web:
        web.replica, web.address = served.replica, served.server.http_address
        yield web


@pytest.fixture(scope="module")
def plain_server():
    with _scripted() as served:
        yield served


@pytest.fixture(scope="module")
def parsing_server(tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "template.jinja"
    template.write_text(TEMPLATE)
    service = ServiceOptions(chat_template=template, tool_format="qwen", reasoning_format="think")
    with _scripted(service=service) as served:
        yield served


@pytest.fixture
def web(plain_server):
    yield from _fresh_client(plain_server)


@pytest.fixture
def parsing(parsing_server):
    """Its prompts are the messages as JSON, and its replies are read as Qwen's."""
    yield from _fresh_client(parsing_server)


@pytest.fixture(autouse=True)
def no_errors_logged(caplog):
    yield
    assert [r.getMessage() for r in caplog.get_records("call") if r.levelno >= logging.ERROR] == []
