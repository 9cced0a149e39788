"""The Dockerfiles, without a container engine. `run_image.sh` builds and runs the CPU image."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from fnmatch import fnmatch
from pathlib import Path

import pytest

from tests.deploy.files import DEPLOY, ROOT
from tests.support.tiny import save_tiny

BOTH = pytest.mark.parametrize("image", ["cpu", "cuda"])


def stages_of(image):
    """Each is a list of instructions with their arguments."""
    text = re.sub(r"^#.*\n", "", (DEPLOY / f"Dockerfile.{image}").read_text(), flags=re.M)
    stages = []
    for line in filter(None, text.replace("\\\n", "").splitlines()):
        instruction, arguments = line.split(maxsplit=1)
        if instruction == "FROM":
            stages.append([])
        elif stages:
            stages[-1].append((instruction, arguments))
    return stages


def variables_of(stage):
    settings = (word for name, words in stage if name == "ENV" for word in words.split())
    return dict(setting.split("=", 1) for setting in settings)


def is_ignored(path):
    """The last line of .dockerignore that matches the path or one of its folders decides."""
    ignored = False
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if any(fnmatch(str(part), line.lstrip("!")) for part in (path, *path.parents[:-1])):
            ignored = not line.startswith("!")
    return ignored


def files_under(name):
    found = [ROOT / name] if (ROOT / name).is_file() else (ROOT / name).rglob("*")
    return [path.relative_to(ROOT) for path in found if path.is_file()]


def copy(arguments, folder):
    *sources, destination = arguments.split()
    for source in sources:
        sent = [path for path in files_under(source) if not is_ignored(path)]
        assert sent, f"{source} is missing or ignored"
        for path in sent:
            below = path.name if path == Path(source) else path.relative_to(source)
            (folder / destination / below).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / path, folder / destination / below)


@BOTH
def test_the_build_stage_gets_every_source_of_the_wheel(image, tmp_path):
    for instruction, arguments in stages_of(image)[0]:
        if instruction == "COPY":
            copy(arguments, tmp_path)
    project = tomllib.loads((tmp_path / "pyproject.toml").read_text())
    build = project["tool"]["scikit-build"]
    needed = [project["project"]["readme"], build["cmake"]["source-dir"], "constraints.txt"]
    for name in needed + build["wheel"]["packages"]:
        for path in files_under(name):
            assert (tmp_path / path).exists() == (path.suffix not in (".pyc", ".so")), path


@pytest.mark.parametrize("path", [".venv/bin/python", ".git/config", "key.pem", "deploy/.env"])
def test_nothing_else_reaches_the_builder(path):
    assert is_ignored(Path(path))


@BOTH
def test_an_image_is_what_the_chart_and_compose_expect(image):
    stage = stages_of(image)[-1]
    settings, variables = dict(stage), variables_of(stage)
    assert json.loads(settings["ENTRYPOINT"]) == ["truedraft"]
    assert settings["USER"] == "10001:10001"
    assert (variables["HF_HOME"], variables["HOME"]) == ("/cache", "/tmp")
    assert variables["XDG_CACHE_HOME"] == "/cache", "or every start would hash the weights"
    assert variables["PATH"].startswith(settings["COPY"].split()[-1] + "/bin:")


def test_the_images_differ_only_in_torch_triton_and_the_driver():
    cpu, cuda = ({step for stage in stages_of(each) for step in stage} for each in ("cpu", "cuda"))
    own = r'torch|TORCH_INDEX|HF_HOME|pip install (\.|"\.\[cuda\]")$|recommends gcc libc6-dev'
    assert all(re.search(own, arguments) for _, arguments in cpu ^ cuda)


def test_the_cuda_image_has_triton_and_the_compiler_that_it_calls():
    build, final = (str(stage) for stage in stages_of("cuda"))
    assert ".[cuda]" in build and " gcc " in final


def test_the_cuda_image_looks_for_the_driver_where_gke_mounts_it():
    assert variables_of(stages_of("cuda")[-1])["LD_LIBRARY_PATH"] == "/usr/local/nvidia/lib64"


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_the_build_stage_installs_a_server_that_answers(tmp_path):
    """Uses this machine's Python, compiler and package index."""
    stage = stages_of("cpu")[0]
    source, prefix = tmp_path / "src", tmp_path / "installed"

    def here(text):
        text = text.replace("/opt/truedraft", str(prefix)).replace("/src/", f"{source}/")
        text = re.sub(r"^python\b", sys.executable, text)
        return text.replace(' --index-url "${TORCH_INDEX}"', "")

    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {name: here(value) for name, value in variables_of(stage).items()}
    for instruction, arguments in stage:
        if instruction == "COPY":
            copy(arguments, source)
        elif instruction == "RUN" and not arguments.startswith("apt-get"):
            subprocess.run(here(arguments), shell=True, cwd=source, env=env, check=True)
    shutil.rmtree(source)

    command = [prefix / "bin/truedraft", "generate", "--model", save_tiny(tmp_path / "model")]
    command += ["--raw", "--json", "--ignore-eos", "--max-tokens", "8", "Hello"]
    answer = subprocess.check_output(command, cwd=tmp_path, env=env)
    assert len(json.loads(answer)["token_ids"]) == 8
