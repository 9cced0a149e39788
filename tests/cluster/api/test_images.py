"""Pictures from each kind of client to the replica, with transformers' processors as the oracle."""

import http.server
import io
import json
import logging
import threading
from contextlib import contextmanager, nullcontext

import grpc
import numpy as np
import PIL.Image
import pytest

import truedraft
from tests.support.pictures import data_url, file_of, image_part, noise, save_processor
from tests.support.scripted import ScriptedReplica, scripted_server
from tests.support.web import CHAT, GENERATE, web_client
from truedraft.v1 import generation_pb2 as pb
from truedraft.v1.generation_pb2_grpc import GenerationServiceStub
from truedraft_cli import app
from truedraft_cli.commands import parity
from truedraft_cluster.config import ServiceOptions
from truedraft_cluster.protocol import limits
from truedraft_workers.config.images import MARKUP

CONTEXT = 2048
PICTURE = noise(40, 24)
PNG = file_of(PICTURE)


def user(*parts):
    return [{"role": "user", "content": [text(p) if isinstance(p, str) else p for p in parts]}]


def text(said):
    return {"type": "text", "text": said}


@contextmanager
def serving(folder, style, **options):
    target, processor = save_processor(folder, style)
    replica, service = ScriptedReplica(context_length=CONTEXT), ServiceOptions(**options)
    with (
        scripted_server(replica, service=service, target=target) as served,
        web_client(served.server.http_address) as served.web,
    ):
        served.processor, served.vision = processor, target["vision"]
        yield served


class Host(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        moves = {"/moved": "/cat", "/loop": "/loop", "/away": f"//{self.server.other}/cat"}
        if self.path == "/silent":
            self.rfile.read()
            return
        self.send_response(302 if self.path in moves else 404 if self.path == "/gone" else 200)
        self.send_header("Location", moves.get(self.path, ""))
        self.end_headers()
        self.wfile.write(PNG)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def host():
    """It is allowed by its address, and not by the name `other`."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.name, server.other = (
            f"{n}:{server.server_port}" for n in ("127.0.0.1", "localhost")
        )
        server.asked = []
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def shared(tmp_path_factory, host):
    with serving(tmp_path_factory.mktemp("qwen"), "qwen", allowed_media_domains=(host.name,)) as s:
        yield s


@pytest.fixture
def served(shared):
    shared.replica.arrivals.queue.clear()
    return shared


def arrival(served, messages, **body):
    served.web.chat(messages, **body)
    return served.replica.next_arrival()


def as_the_processor_gives(images, served):
    processing, processor = served.vision.processing, served.processor.image_processor
    for image in images:
        levels = np.frombuffer(image.pixels, np.uint8).reshape(image.height, image.width, 3)
        values = ((levels / 255 - processing.mean) / processing.std).transpose(2, 0, 1)
        yield values.ravel() if processing.side else processor.patchify(values, 4, 2, 2)[0].ravel()


@pytest.mark.parametrize("style", MARKUP)
def test_ids_and_pixels_are_those_of_transformers(tmp_path, style):
    shown = [noise(37, 90, "RGBA"), noise(301, 177), noise(5, 3, "L"), noise(20, 20)]
    a, b, c, d = (image_part(data_url(file_of(picture))) for picture in shown)
    messages = [
        *user(a, "Which? ", " Say.", b, c),
        {"role": "assistant", "content": [text("That.")]},
        {"role": "tool", "content": [text("Found"), d]},
    ]
    plain = json.loads(json.dumps(messages).replace('"type": "image_url"', '"type": "image"'))
    with serving(tmp_path, style) as served:
        usage = served.web.chat(messages)["usage"]
        request = served.replica.next_arrival()
        assert served.client.tokenize(messages=messages) == request.prompt_ids
    tokenizer = served.processor.tokenizer
    prompt = tokenizer.apply_chat_template(plain, tokenize=False)
    expected = served.processor(text=[prompt], images=[shown], return_tensors="np")

    assert list(request.prompt_ids) == expected["input_ids"][0].tolist()
    assert usage["prompt_tokens"] == len(request.prompt_ids)
    taken = [position for image in request.images for position in range(image.start, image.end)]
    assert taken == np.flatnonzero(expected["input_ids"][0] == served.vision.token_id).tolist()
    if "image_grid_thw" in expected:
        grids = [[1, 2 * image.rows, 2 * image.columns] for image in request.images]
        assert grids == expected["image_grid_thw"].tolist()
    # One level of one pixel is a hundred times this tolerance, which covers only fp32's rounding.
    found = np.concatenate([*as_the_processor_gives(request.images, served)])
    np.testing.assert_allclose(found, expected["pixel_values"].ravel(), atol=5e-5, rtol=0)


def test_every_way_in_gives_the_same_request(served, host, tmp_path):
    (path := tmp_path / "cat.png").write_bytes(PNG)
    expected = arrival(served, user(image_part(data_url(PNG)), "What?"))

    def check():
        request = served.replica.next_arrival()
        assert (request.prompt_ids, request.images) == (expected.prompt_ids, expected.images)

    for part in (
        {"type": "image_url", "image_url": data_url(PNG)},
        {"type": "input_image", "image_url": data_url(PNG), "detail": "high"},
        image_part(f"http://{host.name}/moved"),
    ):
        served.web.chat(user(part, "What?"))
        check()
    for part in (PNG, path, PICTURE, image_part(data_url(PNG)), {"type": "image", "image": path}):
        served.client.generate(messages=[{"role": "user", "content": [part, "What?"]}])
        check()
    raw = "[user]\n\n<|image_pad|>What?\n[assistant]"
    for body in (
        {"text": raw, "image_data": data_url(PNG).partition(",")[2]},
        {"text": raw, "image_data": [{"url": data_url(PNG)}]},
        {"text": [raw], "image_data": [[data_url(PNG)]]},
    ):
        served.web.answer(GENERATE, **body)
        check()
    (prompts := tmp_path / "p.jsonl").write_text('{"prompt": "What?", "images": ["cat.png"]}')
    for arguments in (["--image", str(path), "What?"], ["--prompts", str(prompts)]):
        assert app.run(["generate", "--server", served.address, *arguments]) == 0
        check()
    assert np.frombuffer(expected.images[0].pixels, np.uint8).tolist() == [*PICTURE.tobytes()]


def test_the_command_fetches_a_url_that_the_server_would_not(served, host, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "localhost")
    command = ["generate", "--server", served.address, "What?", "--image"]
    assert app.run([*command, f"http://{host.other}/moved"]) == 0
    assert served.replica.next_arrival().images[0].pixels == PICTURE.tobytes()
    assert app.run([*command, f"http://{host.other}/gone"]) != 0
    assert "/gone: the status is 404" in capsys.readouterr().err


def test_chat_and_parity_show_the_picture(served, tmp_path, monkeypatch):
    (path := tmp_path / "cat.png").write_bytes(PNG)
    monkeypatch.setattr("sys.stdin", io.StringIO("What?\nSure?\n"))
    monkeypatch.setattr(parity, "private_client", lambda *_: nullcontext(served.client))
    for command, requests in (
        (["chat", "--server", served.address], 2),
        (["parity", "--model", "m", "--concurrency", "1", "--temperature", "0"], 4),
    ):
        assert app.run([*command, "--image", str(path)]) == 0
        shown = [served.replica.next_arrival().images for _ in range(requests)]
        assert all([image.pixels for image in each] == [PICTURE.tobytes()] for each in shown)


def test_resized_pixels_count_in_the_budget_for_requests(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_REQUESTS_BYTES", 2**18)
    blank = image_part(data_url(file_of(PIL.Image.new("1", (160, 160)))))
    with serving(tmp_path, "qwen") as served:
        assert served.web.chat(user(blank))
        assert "MiB of memory" in served.web.refusal(CHAT, messages=user(*[blank] * 3))["message"]


def test_the_sdk_keeps_the_orientation_of_pillows_images(served):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    photo = PIL.Image.open(io.BytesIO(file_of(PICTURE, "JPEG", exif=exif)))
    images = []
    for _ in range(2):
        served.client.generate(messages=[{"role": "user", "content": [photo]}])
        images += served.replica.next_arrival().images
        photo.load()
    assert images[0] == images[1] and (images[0].height, images[0].width) == (40, 24)


def test_choices_share_their_images_and_low_detail_takes_fewer_tokens(served):
    url = data_url(file_of(noise(160, 160)))
    first, second = arrival(served, user(image_part(url)), n=2), served.replica.next_arrival()
    assert first.images is second.images and first.images[0].tokens == 400
    assert arrival(served, user(image_part(url, detail="low"))).images[0].tokens == 256


def test_an_image_token_in_a_message_stays_text(served):
    for parts in (["<|image_pad|>"], ["<|image_", "pad|>", image_part(data_url(PNG))]):
        request = arrival(served, user(*parts))
        assert request.prompt_ids.count(served.vision.token_id) == 15 * len(request.images)
        assert b"<|image_pad|>" in bytes(id_ for id_ in request.prompt_ids if id_ < 256)


def test_a_stream_resumes_only_with_its_pictures(served):
    def header(picture, **fields):
        parts = [{"image": {"data": file_of(picture)}}]
        chat = {"messages": [{"role": "user", "parts": parts}]}
        request = pb.GenerateStreamRequest(prompt={"chat": chat}, options={"seed": 1}, **fields)
        with grpc.insecure_channel(served.address, [("grpc.enable_http_proxy", 0)]) as channel:
            first, *_ = GenerationServiceStub(channel).GenerateStream(request)
        return first.header

    first = header(PICTURE)
    names = ("seed", "max_tokens", "prompt_token_ids", "system_fingerprint", "resume_key")
    resume = {name: getattr(first, name) for name in names} | {"choices": [{}]}
    assert header(PICTURE, resume=resume).resume_key == first.resume_key
    with pytest.raises(grpc.RpcError, match="options or pictures are not those"):
        header(noise(40, 24, seed=1), resume=resume)


def test_refusals_name_the_cause_and_log_nothing_of_the_request(served, host, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "truedraft_cluster")
    good, cut = image_part(data_url(PNG)), image_part(data_url(file_of(noise(160, 160))[:999]))
    host.asked.clear()
    for parts, cause in (
        ([good, cut], "messages[0].content[1] is corrupt or cut short"),
        ([cut] * 6, "2400 of them in pictures"),
        ([good] * 129, "limit of 128 pictures"),
        ([image_part(data_url(PNG), detail="fine")], "detail"),
        ([image_part(data_url(PNG), max_pixels=9)], "max_pixels is not supported"),
        ([image_part(f"http://{host.other}/cat")], "has a URL whose host is not in"),
        ([image_part(f"http://{host.name}@{host.other}/cat")], "has a URL whose host is not in"),
        ([image_part(f"http://{host.name}/away")], "is redirected to a URL whose host is not in"),
        ([image_part(f"http://{host.name}/loop")], "redirected over 5 times"),
        ([image_part(f"http://{host.name}/gone")], "the status is 404"),
        ([image_part(f"https://{host.name}/cat")], "ConnectError ([SSL"),
    ):
        assert cause in served.web.refusal(CHAT, messages=user(*parts))["message"]
    assert "/cat" not in host.asked
    for limit, value, path, cause in (
        ("MAX_PICTURE_BYTES", 100, "cat", "MiB for a picture"),
        ("FETCH_SECONDS", 0.1, "silent", "not fetched in 0.1 s"),
    ):
        monkeypatch.setattr(limits, limit, value)
        messages = user(image_part(f"http://{host.name}/{path}"))
        assert cause in served.web.refusal(CHAT, messages=messages)["message"]
    error = served.web.refusal(GENERATE, text="What?", image_data=data_url(PNG))
    assert "needs <|image_pad|> once for each" in error["message"]
    assert served.replica.arrivals.empty() and served.web.chat(user(good))
    assert "a picture is corrupt" in caplog.text
    assert "localhost" not in caplog.text and "base64," not in caplog.text


def test_a_template_must_show_each_picture(tmp_path):
    (template := tmp_path / "template.jinja").write_text(
        "{% for m in messages %}[{{ m.role }}]{% for part in m.content %}{{ part.text }}"
        "{% if part.type == 'image' and m.role == 'user' %}<|image_pad|>{% endif %}"
        "{% endfor %}{% endfor %}"
    )
    part = image_part(data_url(PNG))
    with serving(tmp_path, "qwen", chat_template=template) as served:
        asked = [*user("Look."), {"role": "assistant", "content": "I will."}]
        request = arrival(served, [*asked, {"role": "tool", "content": [part]}])
        messages = [{"role": "system", "content": [part]}, *user("What?")]
        assert "shows 0 of the 1 pictures" in served.web.refusal(CHAT, messages=messages)["message"]
    assert bytes(request.prompt_ids[: request.images[0].start]).endswith(b"[user]Tool result:\n")


def test_the_server_says_whether_it_takes_images(served):
    info, [model] = served.client.info(), served.web.http.get("/v1/models").json()["data"]
    assert (info.takes_images, info.max_image_tokens) == (True, 2048)
    assert model["input_modalities"] == ["text", "image"]
    with scripted_server() as plain:
        assert not plain.client.info().takes_images
        with pytest.raises(truedraft.InvalidRequestError, match="no images: it has no vision"):
            plain.client.generate(messages=[{"role": "user", "content": [PNG]}])
