"""Checks the manual's links, and runs its examples with only the ports and models replaced."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import typer

from tests.support.server import PATIENCE_SECONDS, serve
from tests.support.tiny import save_tiny
from tests.support.tools import find_tool
from truedraft_cli.app import app
from truedraft_cli.prompts import read_prompts

ROOT = Path(__file__).parents[2]
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# These start many servers, and show nothing of an answer that a tiny model could not give.
WITH_TINY_MODELS = ("README.md", "docs/cli.md", "docs/performance.md")
SLOW = (*WITH_TINY_MODELS, "docs/images.md")
NOT_RUN = {
    "make test": "it is this suite",
    "source .venv": "the environment is already active",
    "pip install": "test_installation.py does it",
    "python -m benchmarks.peers": "it needs llama.cpp and vLLM",
    "python -m benchmarks.targets": "it needs the peers, and half an hour",
    "python -m benchmarks.quality": "it needs llama.cpp",
    "python -m benchmarks.chaos": "test_chaos.py runs it with fewer faults",
}


def blocks_of(page):
    return re.findall(r"^```(sh|python|json)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def pages():
    paths = [ROOT / "README.md", ROOT / "client/README.md", *sorted(ROOT.glob("docs/*.md"))]
    for page in (str(path.relative_to(ROOT)) for path in paths):
        if blocks_of(page):
            yield pytest.param(page, marks=[pytest.mark.full] if page in SLOW else [])


def commands_of(script):
    """A command goes on after a backslash, and while a quote is open."""
    command = ""
    for line in script.replace("\\\n", "").splitlines():
        command += line + "\n"
        try:
            words = shlex.split(command, comments=True)
        except ValueError:
            continue
        if words:
            yield command
        command = ""


class Reader:
    """Follows a page. Its examples reach the last server that it showed, or else `make serve`."""

    def __init__(self, folder, server, models):
        self._folder, self._server, self._models = folder, server, models
        self._variables = ""
        self.servers = ExitStack()

    def follow(self, language, text):
        if language == "python":
            self._run(sys.executable, "-c", self._localized(text))
        elif language == "json":
            (self._folder / "shown.jsonl").write_text(text)
            assert len(read_prompts(self._folder / "shown.jsonl")) == len(text.splitlines())
        else:
            for command in commands_of(text):
                self._type(self._localized(command))

    def _type(self, command):
        if re.match(r"\w+=", command):
            self._variables += command
        elif command.startswith("truedraft serve"):
            arguments = command.removeprefix("truedraft serve").rstrip("&\n")
            self._serve(*self._shell(f"printf '%s\\0' {arguments}").split("\0")[:-1])
        elif command.startswith("make "):
            self._make(shlex.split(command, comments=True)[1])
        elif not command.startswith(tuple(NOT_RUN)):
            self._shell(command)

    def _make(self, goal):
        if f"make {goal}" not in NOT_RUN:
            models = f"MODEL={self._models[DEFAULT]}", f"DRAFT={self._models[SMALL]}"
            # Otherwise it would inherit the ARGS of the make that runs these tests.
            recipe = self._run("make", "-snC", ROOT, "-o", "install", goal, *models, "ARGS=")
            self._type(recipe.removeprefix(".venv/bin/"))

    def _serve(self, *arguments):
        self.servers.close()
        self._server = self.servers.enter_context(serve(*arguments))

    def _localized(self, text):
        text = text.replace("127.0.0.1:50051", self._server.grpc_address)
        text = text.replace("127.0.0.1:8000", self._server.http_address)
        for name, folder in self._models.items():
            text = text.replace(name, str(folder))
        return text

    def _shell(self, command):
        if command.startswith("grpcurl"):
            command = command.replace("grpcurl", find_tool("grpcurl"), 1)
        return self._run("bash", "-euo", "pipefail", "-c", self._variables + command)

    def _run(self, *command):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        direct = {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        ran = subprocess.run(
            command,
            env=os.environ | direct | {"PATH": path, "PYTHONPATH": str(ROOT)},
            input="Hello\n" if "truedraft chat" in command[-1] else "",
            capture_output=True,
            text=True,
            timeout=3 * PATIENCE_SECONDS,
        )
        assert ran.returncode == 0, f"{command[-1]}\n{ran.stdout}\n{ran.stderr}"
        return ran.stdout


@pytest.fixture(scope="module")
def default_server():
    with serve("--model", SMALL, "--served-model-name", DEFAULT) as server:
        yield server


def stand_ins(folder, tiny):
    """Tiny checkpoints and short prompts files, under the names that the pages use."""
    (folder / "docs").mkdir()
    for name in ("target", "drafter", "random-135m"):
        (folder / name).symlink_to(tiny)
    for name in ("humaneval-20", "gsm8k-200", "mtbench-16", "openings"):
        lines = (json.dumps({"prompt": f"{name} {count}: " * 60}) + "\n" for count in range(3))
        (folder / f"{name}.jsonl").write_text("".join(lines))
    return dict.fromkeys((SMALL, DEFAULT, "HuggingFaceTB/SmolLM2-360M-Instruct"), tiny)


def prose_of(path):
    return re.sub(r"^```.*?^```", "", path.read_text(), flags=re.M | re.S)


def anchors_of(path):
    """The anchors that GitHub makes from a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(path), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_relative_link_resolves():
    links = [
        (page, link)
        for page in [*ROOT.glob("*.md"), *ROOT.glob("*/README.md"), *ROOT.glob("docs/*.md")]
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page))
    ]
    assert links
    broken = []
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert broken == []


def test_commands_that_are_only_shown_have_the_flags_that_they_are_given():
    commands = typer.main.get_command(app).commands
    shown = [
        found
        for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
        for found in re.findall(
            r"^\$ .*\btruedraft(?:_cli)? ([a-z-]+) (.*)", page.read_text().replace("\\\n", ""), re.M
        )
        if found[0] in commands
    ]
    assert shown
    for name, arguments in shown:
        known = {flag for each in commands[name].params for flag in each.opts + each.secondary_opts}
        assert set(re.findall(r"(?<!\S)--[a-z-]+", arguments)) <= known, (name, arguments)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("page", list(pages()))
def test_every_example_runs(page, default_server, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models = {}
    if page in WITH_TINY_MODELS:
        tiny = save_tiny(tmp_path_factory.mktemp("tiny"), max_position_embeddings=4096)
        models = stand_ins(tmp_path, tiny)
    reader = Reader(tmp_path, default_server, models)
    with reader.servers:
        for block in blocks_of(page):
            reader.follow(*block)
