"""SmolVLM looks at pictures, through real actors, gRPC and the `openai` package."""

import base64
import io

import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.server import serve
from tests.support.web import CHAT, error_of, web_client

pytestmark = pytest.mark.full

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ENGINE = "--model", MODEL, "--context-length", 1024
WORD, COLOUR = "What word is written here?", "What colour is the word?"
TILES = 5
"""Four across, and the whole picture."""


@pytest.fixture(scope="module")
def picture():
    image = Image.new("RGB", (640, 160), "white")
    font = ImageFont.load_default(110)
    ImageDraw.Draw(image).text((320, 80), "GARDEN", "red", font, anchor="mm", stroke_width=3)
    return image


def encoded(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def ask(client, picture, question):
    messages = [{"role": "user", "content": [encoded(picture), question]}]
    return client.generate(messages=messages, max_tokens=12, temperature=0, trace=True)


def over_http(data, question):
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return {"model": MODEL, "messages": [{"role": "user", "content": parts}], "temperature": 0}


@pytest.fixture(scope="module")
def plain(picture):
    with (
        serve(*ENGINE, "--draft", "none", "--no-prefix-cache") as server,
        server.client() as client,
    ):
        return {question: ask(client, picture, question) for question in (WORD, COLOUR)}


def test_it_reads_a_word_and_names_a_colour_as_transformers_does(picture, plain):
    assert "garden" in plain[WORD].text.lower() and "red" in plain[COLOUR].text.lower()
    processor = AutoProcessor.from_pretrained(MODEL)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    for question, ours in plain.items():
        parts = [{"type": "image"}, {"type": "text", "text": question}]
        chat = [{"role": "user", "content": parts}]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=text, images=[picture], return_tensors="pt")
        (tokens,) = model.generate(**inputs, max_new_tokens=12, do_sample=False).tolist()
        assert [*ours.prompt_token_ids, *ours.token_ids] == tokens


def test_a_drafter_two_ranks_and_the_caches_change_no_bit(picture, plain):
    with (
        serve(*ENGINE, "--draft", "self", "--width", 4, "--tp", 2) as server,
        server.client() as client,
        web_client(server.http_address) as web,
    ):
        for question in (WORD, COLOUR, WORD):
            answer = ask(client, picture, question)
            assert answer.logits_digest == plain[question].logits_digest
            assert server.metric("truedraft_vision_runs_total") == TILES
        assert answer.cached_tokens > TILES * 64 and answer.spec_num_correct_drafts > 0

        cut_short, huge = encoded(picture)[:2000], encoded(Image.new("1", (10000, 10000)))
        for data, cause in [(cut_short, "truncated"), (huge, "pixels")]:
            assert cause in error_of(web.post(CHAT, **over_http(data, WORD)), 400)["message"]
        completion = web.openai.chat.completions.create(**over_http(encoded(picture), COLOUR))
        assert completion.choices[0].message.content == plain[COLOUR].text
        assert server.metric("truedraft_vision_runs_total") == TILES
