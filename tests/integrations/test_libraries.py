"""Libraries stream, call a tool and get structured output over each API that they speak."""

import json
import re
from pathlib import Path

import pytest

from tests.support.clients import MODEL, after_thought, call, last_message, user_of
from tests.support.steered import steered_server

pytestmark = pytest.mark.full

PROGRAMS = Path(__file__).parent / "programs"
CONTEXT = 8192
GREETING = "Hello there, naïve world!"
CITY = {"name": "Oslo", "coastal": True}


def replies(prompt):
    """The model writes JSON only if a grammar rules out its plain answer."""
    message = last_message(prompt)
    if found := re.search(r"(\d+) degrees in Oslo", message):
        return after_thought(prompt, f"It is {found[1]} degrees.")
    if "weather" in message:
        return after_thought(prompt, call("get_weather", city="Oslo"))
    if "Describe" in message:
        # A library may ask for structured output as a call to a tool of its own.
        calls = [call(name, **CITY) for name in re.findall(r"'name': '(\w+)'", prompt)]
        return after_thought(prompt, "It is a city.", json.dumps(CITY), *calls)
    return after_thought(prompt, GREETING)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with steered_server(tmp_path_factory.mktemp("model"), MODEL, MODEL, CONTEXT) as steered:
        steered.script = replies
        yield steered


@pytest.fixture(scope="module", params=["pydantic_ai", "langchain", "litellm"])
def results(request, server, tmp_path_factory):
    """What the library's program printed, by API and task."""
    with user_of(server.address, tmp_path_factory.mktemp("user")) as user:
        printed = user.run("python", PROGRAMS / f"with_{request.param}.py", MODEL)
    return {"library": request.param} | json.loads(printed.splitlines()[-1])


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_a_library_gets_its_answers(results, api):
    expected = {"streamed": GREETING, "with_tool": "It is 17 degrees.", "structured": CITY}
    if results["library"] == "litellm":
        expected["too_long"] = "ContextWindowExceededError"
    assert results[api] == expected
