"""An agent's prompt extends the one before it, or else departs from it where the cache expects."""

from itertools import pairwise

import pytest

from tests.support.chat_models import TEMPLATES, chat_tokenizer
from tests.support.family_replies import CALL_FORMATS, family_tokenizer
from tests.support.prompts import Prompter, agent_turns, processed, published, system, user
from truedraft_cluster.protocol.request import Chat, Message, Tool

TOOLS = [Tool("weather", "Tells.")]
HEADER = "x-anthropic-billing-header: cc_version=2.1.37.a3f; cc_entrypoint=cli; cch=1a2b3;"
# As Qwen's does, it shows only the reasoning that follows the user's last message.
FORGETFUL = (
    "{% for m in messages %}[{{ m.role }}]"
    "{% if 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "{{ m.reasoning_content }}{% endif %}{{ m.content }}{% endfor %}[assistant]"
)


def model_of(name):
    if name.startswith("smollm"):
        return published(name)
    return Prompter(family_tokenizer(name) if name in CALL_FORMATS else chat_tokenizer(name))


@pytest.mark.parametrize(
    "name", ["smollm2", "smollm3", *sorted({*TEMPLATES} - {"muse"}), "harmony", "glm4", "lfm2"]
)
def test_each_prompt_of_an_agent_starts_with_the_one_before(name):
    prompts = [model_of(name).ids(*messages, tools=TOOLS) for messages in agent_turns()]
    for earlier, later in pairwise(prompts):
        assert later[: len(earlier)] == earlier


def test_the_branch_points_are_where_later_prompts_depart():
    tokenizer = family_tokenizer("none", template=FORGETFUL)
    thought = Message("assistant", "Wait.", reasoning="So.")
    messages = [system("Be brief."), user("Hi"), thought, Message("tool", "A long result.")]
    request = processed(tokenizer, Chat(messages))
    head = "[system]Be brief.[user]"
    assert [bytes(request.prompt_ids[:point]).decode() for point in request.branch_points] == [
        head,
        f"{head}Hi[assistant]",
        f"{head}Hi[assistant]So.Wait.[tool]A long result.[as",
    ]


@pytest.mark.parametrize(
    "leading",
    [
        [system(f"{HEADER}Be brief.")],
        [system(f"{HEADER}\n\nBe brief.")],
        [system(f"{HEADER[:-1]}\nBe brief.")],
        [system(HEADER), system("Be brief.")],
    ],
)
def test_a_billing_header_is_left_out(leading):
    model = Prompter(chat_tokenizer())
    assert model.ids(*leading, user("Hi")) == model.ids(system("Be brief."), user("Hi"))


def test_the_same_words_elsewhere_are_kept():
    text = Prompter(chat_tokenizer()).text(system(f"Explain {HEADER}"), user(HEADER))
    assert text.count(HEADER) == 2
