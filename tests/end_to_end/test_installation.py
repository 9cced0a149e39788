"""The project works when it is installed outside the checkout. The git URL installs `HEAD`."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
CONSTRAINTS = ("-c", CHECKOUT / "constraints.txt")

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(requirement, folder):
    """Returns the `bin` folder of a fresh environment."""
    venv.create(folder / "venv", with_pip=True)
    run(folder / "venv/bin/pip", "install", "--no-compile", *CONSTRAINTS, requirement, cwd=folder)
    return folder / "venv/bin"


def built_wheel(folder):
    """By way of the source distribution, so that a file missing from that shows too."""
    run(sys.executable, "-m", "build", "--outdir", folder / "dist", CHECKOUT, cwd=folder)
    (wheel,) = (folder / "dist").glob("*.whl")
    return wheel


def git_url(folder):
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_generate_works_from_an_installation(source, target, drafter, client, tmp_path):
    programs = install(source(tmp_path), tmp_path)
    output = run(
        *(programs / "truedraft", "generate", "--model", target, "--draft", drafter),
        *("--raw", "--max-tokens", "16", "--json", "--trace", "trace.jsonl", "Hello"),
        cwd=tmp_path,
    )
    expected = client.generate("Hello", max_tokens=16, trace=True)
    assert json.loads(output)["logits_digest"] == expected.logits_digest


def test_the_client_installs_without_torch_or_ray(server, client, tmp_path):
    programs = install(CHECKOUT / "client", tmp_path)
    installed = json.loads(run(programs / "pip", "list", "--format", "json", cwd=tmp_path))
    assert not {"torch", "ray"} & {package["name"] for package in installed}
    script = (
        f"import truedraft; client = truedraft.Client({server.grpc_address!r}); "
        "print(client.generate('Hello', max_tokens=8).token_ids)"
    )
    printed = run(programs / "python", "-c", script, cwd=tmp_path)
    assert printed.strip() == str(client.generate("Hello", max_tokens=8).token_ids)
