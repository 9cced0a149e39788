"""What the programs here share. They run in the environment of `make clients`, not in ours."""

import json
import sys
import traceback

import pydantic

MODEL = sys.argv[1]
OPENAI_URL, ANTHROPIC_URL, KEY = "http://127.0.0.1:8000/v1", "http://127.0.0.1:8000", "unused"
GREET, WEATHER, DESCRIBE = "Greet me.", "What is the weather in Oslo?", "Describe Oslo."


class City(pydantic.BaseModel):
    name: str
    coastal: bool


def get_weather(city: str) -> str:
    """Get the temperature in a city."""
    return f"17 degrees in {city}"


def report(models, *tasks):
    """Prints what each task gives with the model of each API, or how it failed."""

    def outcome(task, model):
        try:
            return task(model)
        except Exception:
            return traceback.format_exc(-3)

    results = {api: {t.__name__: outcome(t, model) for t in tasks} for api, model in models.items()}
    print(json.dumps(results))
