import json
from functools import partial

import litellm
from tasks import (
    ANTHROPIC_URL,
    DESCRIBE,
    GREET,
    KEY,
    MODEL,
    OPENAI_URL,
    WEATHER,
    City,
    get_weather,
    report,
)

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": PARAMETERS}}]


def asking(text):
    return [{"role": "user", "content": text}]


def streamed(complete):
    chunks = complete(asking(GREET), stream=True)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def with_tool(complete):
    messages = asking(WEATHER)
    message = complete(messages, tools=TOOLS).choices[0].message
    [call] = message.tool_calls
    weather = get_weather(**json.loads(call.function.arguments))
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": weather}]
    return complete(messages, tools=TOOLS).choices[0].message.content


def structured(complete):
    return json.loads(complete(asking(DESCRIBE), response_format=City).choices[0].message.content)


def too_long(complete):
    """LiteLLM tells this error from others by its words, and falls back to a larger model."""
    try:
        complete(asking("word " * 10_000))
    except litellm.BadRequestError as error:
        return type(error).__name__


def completing(provider, url):
    return partial(litellm.completion, f"{provider}/{MODEL}", api_base=url, api_key=KEY)


models = {
    "chat": completing("openai", OPENAI_URL),
    "responses": completing("openai/responses", OPENAI_URL),
    "messages": completing("anthropic", ANTHROPIC_URL),
}
report(models, streamed, with_tool, structured, too_long)
