from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider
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


def streamed(model):
    return "".join(Agent(model).run_stream_sync(GREET).stream_text(delta=True))


def with_tool(model):
    return Agent(model, instructions="Be brief.", tools=[get_weather]).run_sync(WEATHER).output


def structured(model):
    return Agent(model, output_type=City).run_sync(DESCRIBE).output.model_dump()


openai = OpenAIProvider(base_url=OPENAI_URL, api_key=KEY)
anthropic = AnthropicProvider(base_url=ANTHROPIC_URL, api_key=KEY)
models = {
    "chat": OpenAIChatModel(MODEL, provider=openai),
    "responses": OpenAIResponsesModel(MODEL, provider=openai),
    "messages": AnthropicModel(MODEL, provider=anthropic),
}
report(models, streamed, with_tool, structured)
