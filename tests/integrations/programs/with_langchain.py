from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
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
    return "".join(chunk.text for chunk in model.stream(GREET))


def with_tool(model):
    agent = create_agent(model, [get_weather], system_prompt="Be brief.")
    return agent.invoke({"messages": [WEATHER]})["messages"][-1].text


def structured(model):
    return model.with_structured_output(City).invoke(DESCRIBE).model_dump()


models = {
    "chat": ChatOpenAI(model=MODEL, base_url=OPENAI_URL, api_key=KEY),
    "responses": ChatOpenAI(model=MODEL, base_url=OPENAI_URL, api_key=KEY, use_responses_api=True),
    "messages": ChatAnthropic(model=MODEL, base_url=ANTHROPIC_URL, api_key=KEY),
}
report(models, streamed, with_tool, structured)
