import json

import pytest

from tests.support.chat_models import TEMPLATES
from tests.support.scripted import ScriptedReplica, saying, scripted_server
from tests.support.tag_calls import NEXT, TAG_FORMATS, turn
from tests.support.web import CHAT, GENERATE, HI, join_chat_chunks, web_client, without_nulls
from truedraft_cluster.config import ServiceOptions

PARAMETERS = {"properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]
ARGUMENTS = {"zip": "90210", "days": 3}
CAUSE = "takes no video, audio or files"


@pytest.mark.parametrize("tool_format", TAG_FORMATS)
def test_a_call_in_tags_goes_to_the_client_and_back_into_the_prompt(tool_format, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(TEMPLATES[tool_format], encoding="utf-8")
    call = turn(tool_format, ("f", ARGUMENTS))
    is_muse = tool_format == "muse"
    thought = f" to=self<|message|>So.{NEXT}" if is_muse else "So.</think>\n\n"
    body = {"tools": TOOLS, "seed": 1}
    body |= {} if is_muse else {"chat_template_kwargs": {"enable_thinking": True}}
    replica = ScriptedReplica(saying(thought + call, tokens_per_round=5), context_length=4096)
    with (
        scripted_server(replica, service=ServiceOptions(chat_template=template)) as served,
        web_client(served.server.http_address) as web,
    ):
        assert served.client.info().tool_format == tool_format
        [choice] = web.chat(**body)["choices"]
        streamed = join_chat_chunks(web.chat_chunks(**body))
        message = choice["message"]
        [made] = message["tool_calls"]
        web.chat(
            [*HI, message, {"role": "tool", "content": "Rain", "tool_call_id": made["id"]}], **body
        )
        *_, last = (replica.next_arrival() for _ in range(3))

    assert without_nulls(streamed) == without_nulls([choice])
    assert (message["reasoning_content"], message["content"]) == ("So.", None)
    assert json.loads(made["function"]["arguments"]) == ARGUMENTS
    assert choice["finish_reason"] == "tool_calls"
    assert "Rain" in bytes(last.prompt_ids).decode().partition(call)[2]


@pytest.mark.parametrize("kind", ["file", "image", "video_url", "input_audio", "audio_url"])
@pytest.mark.parametrize("role", ["user", "tool"])
def test_media_in_a_message_is_refused_with_the_cause(web, role, kind):
    parts = [{"type": "text", "text": "What is this?"}, {"type": kind, kind: {"url": "data:,"}}]
    error = web.refusal(CHAT, messages=[{"role": role, "content": parts}], stream=True)

    assert error["param"] == "messages[0].content[1].type"
    assert kind in error["message"] and CAUSE in error["message"]


@pytest.mark.parametrize("field", ["video_data", "audio_data"])
def test_media_on_sglangs_route_is_refused_with_the_cause(web, field):
    error = web.refusal(GENERATE, text="hi", **{field: ["data:,"]})

    assert (error["param"], error["code"]) == (field, "unsupported_parameter")
    assert CAUSE in error["message"]
    assert web.answer(GENERATE, text="hi", **{field: []})["text"] == "aé!"
