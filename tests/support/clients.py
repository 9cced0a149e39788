"""Runs other people's agents and libraries, as docs/agents.md says, with no way to the internet."""

import json
import os
import re
import shlex
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.network import lone_host
from tests.support.server import PATIENCE_SECONDS

_ROOT = Path(__file__).parents[2]
_INSTALLED = _ROOT / "build/clients/bin"
_TOOLS = _ROOT / "build/tools/bin"
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
}
MODEL = "HuggingFaceTB/SmolLM3-3B"
"""What the recipes call the model."""


class Recipe:
    """A section of the page."""

    def __init__(self, heading):
        page = (_ROOT / "docs/agents.md").read_text()
        [self._text] = re.findall(rf"^## {heading}\n(.*?)(?=^## |\Z)", page, re.M | re.S)

    @property
    def files(self):
        """By their paths under the home folder."""
        return dict(re.findall(r"`~/(\S+)`:\n\n```\w+\n(.*?)^```", self._text, re.M | re.S))

    @property
    def commands(self):
        lines = re.findall(r"^\$ (.*)", self._text.replace("\\\n", ""), re.M)
        return [shlex.split(line) for line in lines]


class User:
    """Has an empty home, an empty folder to work in, and the server at 127.0.0.1:8000."""

    def __init__(self, host, folder):
        self._host = host
        self.home, self.work = folder / "home", folder / "work"
        self.home.mkdir()
        self.work.mkdir()

    def run(self, *command):
        path = os.pathsep.join(map(str, [_INSTALLED, _TOOLS, *os.get_exec_path()]))
        ran = subprocess.run(
            [*self._host.prefix, *command],
            cwd=self.work,
            env={"HOME": str(self.home), "PATH": path, **_NO_TELEMETRY},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        assert ran.returncode == 0, f"{command}\n{ran.stdout}\n{ran.stderr}"
        return ran.stdout


@contextmanager
def user_of(http_address, folder):
    if not _INSTALLED.exists():
        pytest.skip("the agents and libraries are missing: run `make clients`")
    with lone_host() as host, host.reaching(http_address, 8000):
        yield User(host, folder)


def last_message(prompt):
    """In the format of SmolLM2 and SmolLM3, where the user's turn also brings a tool's result."""
    return prompt.rpartition("<|im_start|>user\n")[2]


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def after_thought(prompt, *replies):
    """SmolLM3 reasons first, unless that is turned off."""
    thought = "<think>\nLet me see.\n</think>\n" if "Reasoning Mode: /think" in prompt else ""
    return [thought + reply for reply in replies]
