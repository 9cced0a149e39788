"""Asks Messages, Responses and `/generate` what the SDK was asked, and reads back the same gist.

Each way takes SDK keywords and returns what `gist` gives for the SDK's answer.
"""

import json
from contextlib import suppress

from tests.support.responses import RESPONSES
from tests.support.web import GENERATE, MESSAGES, named_events_of

_NOT_IN_ALL = ("n", "logprobs", "prompt_logprobs", "min_tokens", "json_object", "choices", "regex")


def common_part(request):
    """The request without the options that one of these APIs lacks."""
    return {name: value for name, value in request.items() if name not in _NOT_IN_ALL}


def gist(answer):
    calls = [(call.id, call.name, _parsed(call.arguments)) for call in answer.tool_calls]
    counts = len(answer.prompt_token_ids), len(answer.token_ids), answer.reasoning_tokens
    return answer.reasoning, answer.content, calls, counts, answer.finish_reason == "length"


def _parsed(arguments):
    """Messages has no way to give arguments that were cut short."""
    with suppress(ValueError):
        return json.loads(arguments)
    return {}


def messages(web, request, stream):
    body = dict(request)
    if "stop" in body:
        body["stop_sequences"] = body.pop("stop")
    if "json_schema" in body:
        body["output_config"] = {
            "format": {"type": "json_schema", "schema": body.pop("json_schema")}
        }
    if "tools" in body:
        functions = [tool["function"] for tool in body["tools"]]
        body["tools"] = [{"name": f["name"], "input_schema": f["parameters"]} for f in functions]
        body["tool_choice"] = {"type": "any" if body["tool_choice"] == "required" else "auto"}
    if stream:
        message = _join_message(named_events_of(web.post(MESSAGES, stream=True, **body)))
    else:
        message = web.answer(MESSAGES, **body)
    blocks, usage = message["content"], message["usage"]
    texts = ("".join(block.get(kind, "") for block in blocks) for kind in ("thinking", "text"))
    calls = [(b["id"], b["name"], b["input"]) for b in blocks if b["type"] == "tool_use"]
    counts = (
        usage["input_tokens"] + usage["cache_read_input_tokens"],
        usage["output_tokens"],
        usage["output_tokens_details"]["thinking_tokens"],
    )
    return *texts, calls, counts, message["stop_reason"] == "max_tokens"


def _join_message(events):
    *_, ending, stop = events
    assert stop == {"type": "message_stop"}
    blocks = [event["content_block"] for event in events if event["type"] == "content_block_start"]
    for event in (event for event in events if event["type"] == "content_block_delta"):
        block = blocks[event["index"]]
        [(name, piece)] = (item for item in event["delta"].items() if item[0] != "type")
        block[name] = block.get(name, "") + piece
    for block in (block for block in blocks if block["type"] == "tool_use"):
        block["input"] = _parsed(block.get("partial_json", ""))
    return {"content": blocks, "usage": ending["usage"], **ending["delta"]}


def responses(web, request, stream):
    body = dict(request)
    body |= {"input": body.pop("messages"), "max_output_tokens": body.pop("max_tokens")}
    if "json_schema" in body:
        schema = body.pop("json_schema")
        body["text"] = {"format": {"type": "json_schema", "name": "answer", "schema": schema}}
    if "tools" in body:
        body["tools"] = [{"type": "function", **tool["function"]} for tool in body["tools"]]
    events = named_events_of(web.post(RESPONSES, stream=True, **body)) if stream else None
    response = events[-1]["response"] if stream else web.answer(RESPONSES, **body)
    items, usage = response["output"], response["usage"]
    parts = [part for item in items for part in item.get("content") or ()]
    kinds = "reasoning_text", "output_text"
    texts = ["".join(part["text"] for part in parts if part["type"] == kind) for kind in kinds]
    for kind, text in zip(kinds, texts, strict=True) if stream else ():
        assert "".join(e["delta"] for e in events if e["type"] == f"response.{kind}.delta") == text
    calls = [
        (item["call_id"], item["name"], _parsed(item["arguments"]))
        for item in items
        if item["type"] == "function_call"
    ]
    reasoning_tokens = usage["output_tokens_details"]["reasoning_tokens"]
    counts = usage["input_tokens"], usage["output_tokens"], reasoning_tokens
    return *texts, calls, counts, response["status"] == "incomplete"


def generate(web, request, stream):
    options = dict(request)
    names = {"prompt": "text", "token_ids": "input_ids", "cache_salt": "cache_salt"}
    body = {theirs: options.pop(ours) for ours, theirs in names.items() if ours in options}
    options |= {"max_new_tokens": options.pop("max_tokens"), "sampling_seed": options.pop("seed")}
    body["sampling_params"] = options
    result = web.events(GENERATE, **body)[-1] if stream else web.answer(GENERATE, **body)
    info = result["meta_info"]
    counts = info["prompt_tokens"], len(result["output_ids"]), 0
    return "", result["text"], [], counts, info["finish_reason"]["type"] == "length"
