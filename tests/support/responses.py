"""Calls the Responses API, and checks each answer against the types of the `openai` package."""

import json

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.web import conforms, named_events_of

RESPONSES = "/v1/responses"
_EVENTS = TypeAdapter(list[ResponseStreamEvent])


def respond(web, input="hi", **body):
    return conforms(web.answer(RESPONSES, input=input, **body), Response)


def response_events(web, input="hi", **body):
    return checked(named_events_of(web.post(RESPONSES, input=input, stream=True, **body)))


def checked(events):
    _EVENTS.validate_json(json.dumps(events), strict=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def next_prompt(web):
    return bytes(web.replica.next_arrival().prompt_ids).decode()


def said(role, text):
    return {"role": role, "content": text}
