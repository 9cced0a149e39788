"""Real coding agents follow their recipes through two tasks, each of which needs a tool."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import pytest

from tests.support.clients import MODEL, Recipe, after_thought, call, last_message, user_of
from tests.support.steered import steered_server
from truedraft_workers.config.kv_cache import PAGE_TOKENS

pytestmark = pytest.mark.full

CONTEXT = 32768
WORDS = {"note.txt": "plover", "other.txt": "curlew"}


@dataclass(frozen=True)
class Agent:
    heading: str
    read: Callable
    """The call that reads a file."""
    json_flag: str
    outcome: Callable
    """From the events that it prints: its answer, and the cached tokens that it was told of."""

    def set_up(self, user):
        """Returns the recipe's commands."""
        recipe = Recipe(self.heading)
        for path, text in recipe.files.items():
            (user.home / path).parent.mkdir(parents=True)
            (user.home / path).write_text(text)
        user.run("git", "init")
        return recipe.commands

    def run(self, user, command):
        lines = user.run(*command, self.json_flag).splitlines()
        return self.outcome([json.loads(line) for line in lines])


def codex_outcome(events):
    items = [event["item"] for event in events if event["type"] == "item.completed"]
    [answer] = [item["text"] for item in items if item["type"] == "agent_message"]
    return answer, events[-1]["usage"]["cached_input_tokens"]


def opencode_outcome(events):
    [answer] = [event["part"]["text"] for event in events if event["type"] == "text"]
    steps = [event["part"]["tokens"] for event in events if event["type"] == "step_finish"]
    return answer, sum(step["cache"]["read"] for step in steps)


CODEX = Agent(
    "Codex", lambda name: call("exec_command", cmd=f"cat {name}"), "--json", codex_outcome
)
OPENCODE = Agent(
    "opencode", lambda name: call("read", filePath=name), "--format=json", opencode_outcome
)


def has_tools(prompt):
    """A request for a session's title has none."""
    return "<tool_call>" in prompt


def replies(agent, prompt):
    """The model can learn a file's word only from the tool's result."""
    if not has_tools(prompt):
        return after_thought(prompt, "A title")
    if found := re.search(r"the word is (\w+)", last_message(prompt)):
        return after_thought(prompt, f"It says {found[1]}.")
    name = re.findall(r"(\w+\.txt) say", last_message(prompt))[-1]
    return after_thought(prompt, agent.read(name))


# SmolLM2's template has no tools, so the server describes them and holds calls to their schemas.
@pytest.fixture(scope="module", params=[MODEL, "HuggingFaceTB/SmolLM2-135M-Instruct"])
def server(request, tmp_path_factory):
    with steered_server(tmp_path_factory.mktemp("model"), request.param, MODEL, CONTEXT) as steered:
        yield steered


@pytest.mark.parametrize("agent", [CODEX, OPENCODE], ids=lambda agent: agent.heading)
def test_an_agent_reads_files_and_its_prompt_is_prefilled_once(server, agent, tmp_path):
    turns, decode = [], server.tokenizer.decode
    server.script = lambda prompt: replies(agent, prompt)
    with user_of(server.address, tmp_path) as user:
        first, follow_up = agent.set_up(user)
        for name, word in WORDS.items():
            (user.work / name).write_text(f"the word is {word}\n")

        def ask(command):
            server.turns.clear()
            answer, cached = agent.run(user, command)
            calling, answering = (t for t in server.turns if has_tools(decode(t.prompt_ids)))
            if command is first:  # After a follow-up, Codex gives the sum for the session.
                assert cached == calling.cached_tokens + answering.cached_tokens
            turns.extend((calling, answering))
            return answer

        assert ask(first) == "It says plover."
        assert ask(follow_up) == "It says curlew."
        assert ask(first) == "It says plover."

    print([(turn.cached_tokens, len(turn.prompt_ids)) for turn in turns])
    assert all(turn.cached_tokens >= 0.9 * len(turn.prompt_ids) for turn in turns[1:])
    # A long system prompt would reach that share even if the history were never found.
    for earlier, later in pairwise(turns[:4]):
        assert later.cached_tokens >= len(earlier.prompt_ids) - PAGE_TOKENS
    history = decode(turns[3].prompt_ids)
    assert "note.txt say" in history and "It says plover." in history
    assert all(agent.read(name).split("\n")[1] in history for name in WORDS)


def test_codex_runs_a_tool_that_is_in_a_namespace(server, tmp_path):
    def script(prompt):
        is_answered = re.search(r'"goal": ?null', last_message(prompt))
        is_asked = "note.txt" in last_message(prompt)
        reply = call("goals.get_goal") if is_asked else "No goal." if is_answered else "It failed."
        return after_thought(prompt, reply)

    server.script = script
    with user_of(server.address, tmp_path) as user:
        answer, _ = CODEX.run(user, CODEX.set_up(user)[0])
    assert answer == "No goal."
