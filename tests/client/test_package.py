"""The SDK as a package: its stubs and its dependencies."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

import truedraft
from tests.support.tools import find_tool
from truedraft.v1 import generation_pb2, generation_pb2_grpc

ROOT = Path(__file__).parents[2]


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def test_the_stubs_match_the_proto(tmp_path):
    """Compares meaning, since the text changes with protoc. To mend: proto/generate.sh."""
    compiled = tmp_path / "descriptors"
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--descriptor_set_out={compiled}"]
    subprocess.run([*protoc, "truedraft/v1/generation.proto"], cwd=ROOT / "proto", check=True)
    [proto] = FileDescriptorSet.FromString(compiled.read_bytes()).file
    messages = [part for message in proto.message_type for part in (*message.nested_type, message)]
    fields = [field for message in messages for field in message.field]
    for field in fields:
        field.ClearField("json_name")

    assert FileDescriptorProto.FromString(generation_pb2.DESCRIPTOR.serialized_pb) == proto
    types = Path(generation_pb2.__file__).with_suffix(".pyi").read_text()
    assert re.findall(r"(\w+)_FIELD_NUMBER", types) == [field.name.upper() for field in fields]
    servicer = vars(generation_pb2_grpc.GenerationServiceServicer)
    assert [name for name in servicer if name[0].isupper()] == [
        method.name for method in proto.service[0].method
    ]


def test_the_sdk_imports_nothing_of_the_server():
    code = "import sys, truedraft; print(*{name.split('.')[0] for name in sys.modules})"
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())

    assert "grpc" in imported
    server = {"truedraft_cli", "truedraft_cluster", "truedraft_workers", "torch", "ray", "numpy"}
    assert not imported & {*server, "pydantic"}


def test_the_sdk_keeps_in_step_with_the_server_and_needs_only_grpc():
    sdk, server = project(ROOT / "client"), project(ROOT)

    assert sdk["version"] == server["version"] == truedraft.__version__
    assert [need.split(">=")[0] for need in sdk["dependencies"]] == ["grpcio", "protobuf"]
    assert set(sdk["dependencies"]) <= set(server["dependencies"])


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("", "", None),
        ("bool ignore_eos = 4;", "", "was deleted"),
        ("bool ignore_eos = 4;", "string ignore_eos = 4;", "changed type"),
        ("bool ignore_eos = 4;", "bool endless = 4;", "changed name"),
        ("bool ignore_eos = 4;", "bool ignore_eos = 4; bool newOption = 999;", "lower_snake_case"),
    ],
)
def test_make_lint_refuses_a_breaking_or_untidy_proto(tmp_path, old, new, complaint):
    buf = find_tool("buf")
    shutil.copytree(ROOT / "proto", tmp_path / "proto")
    proto = tmp_path / "proto/truedraft/v1/generation.proto"
    proto.write_text(proto.read_text().replace(old, new))

    make = ["make", "-f", ROOT / "Makefile", "lint-proto", f"BUF={buf}"]
    linted = subprocess.run(make, cwd=tmp_path, capture_output=True, text=True)

    assert (linted.returncode == 0) == (complaint is None), linted.stdout + linted.stderr
    assert (complaint or "breaking") in linted.stdout
