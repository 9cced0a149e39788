"""The proto, the SDK, the flags and the docs agree with `SAMPLING_OPTIONS`.

After an option is added to that table, the failures here say what is left to do.
"""

import json
import math
from pathlib import Path

import pytest
import typer
from google.protobuf.descriptor import FieldDescriptor as Field

import truedraft
from tests.cli.fakes import SERVER
from truedraft._requests import _ENCODED_APART, encode_options
from truedraft.v1 import generation_pb2
from truedraft_cli import prompt_options
from truedraft_cli.app import app
from truedraft_cli.flags.groups import flag_name
from truedraft_cluster.api.http import options as http_options
from truedraft_workers.loader import generation_config
from truedraft_workers.protocol.sampling_params import SAMPLING_OPTIONS, SamplingParams

OPTIONS_PAGE = Path(__file__).parents[2] / "docs/options.md"

each_option = pytest.mark.parametrize(
    ("name", "option"), SAMPLING_OPTIONS.items(), ids=list(SAMPLING_OPTIONS)
)


def test_the_proto_and_the_sdk_have_the_same_options():
    proto = generation_pb2.GenerationOptions.DESCRIPTOR.fields_by_name
    sdk = truedraft.Options.__annotations__
    declare = "SamplingParams in workers/truedraft_workers/protocol/sampling_params.py"
    in_proto = "GenerationOptions in proto/truedraft/v1/generation.proto"
    in_sdk = "Options in client/truedraft/_options.py"
    steps = []
    for name, option in SAMPLING_OPTIONS.items():
        field, is_int = proto.get(name), option.kind is int
        types = (Field.TYPE_INT32, Field.TYPE_UINT32) if is_int else (Field.TYPE_DOUBLE,)
        if field is None or field.type not in types or not field.has_presence:
            number = field.number if field else max(each.number for each in proto.values()) + 1
            line = f"optional {'int32' if is_int else 'double'} {name} = {number};"
            steps.append(f"Put `{line}` in {in_proto}, and run proto/generate.sh.")
        if sdk.get(name) != option.kind | None:
            steps.append(f"Put `{name}: {option.kind.__name__} | None` in {in_sdk}.")
    for name in sorted((sdk.keys() | proto.keys()) - SAMPLING_OPTIONS.keys() - _ENCODED_APART):
        if name not in proto:
            steps.append(f"Add `{name}` to {in_proto}, and run proto/generate.sh.")
        elif name not in sdk and name != "constraint":
            steps.append(f"Add `{name}` to {in_sdk}.")
        if sdk.get(name) == float | None or (
            name in proto and proto[name].type == Field.TYPE_DOUBLE
        ):
            steps.append(f"Declare `{name}`, with its range and help, in {declare}.")

    assert not steps, "\n".join(["The options disagree.", *steps])
    sent = encode_options(dict.fromkeys(SAMPLING_OPTIONS, 1)).ListFields()
    assert {field.name: value for field, value in sent} == dict.fromkeys(SAMPLING_OPTIONS, 1)


@pytest.mark.parametrize("module", [http_options, prompt_options, generation_config])
def test_no_option_is_also_listed_as_unsupported(module):
    listed = module._UNSUPPORTED | getattr(module, "_UNSUPPORTED_FILTERS", {})
    both = {name: listed[name] for name in listed.keys() & SAMPLING_OPTIONS.keys()}
    assert not both, (
        f"Remove {both} from {module.__file__}. Clients send those values to turn the option off, "
        "so keep them in its range."
    )


@pytest.mark.parametrize("command", ["generate", "chat", "parity"])
def test_each_option_is_a_flag(command):
    parameters = typer.main.get_command(app).commands[command].params
    assert set(map(flag_name, SAMPLING_OPTIONS)) <= {each.opts[0] for each in parameters}


@each_option
def test_a_flag_has_the_options_range(truedraft, client, name, option):
    step = 1 if option.kind is int else 0.001
    ends = {option.low: option.low - step, option.high: option.high + step}
    ends = {end: beyond for end, beyond in ends.items() if math.isfinite(end)}
    for value in (*ends, *ends.values()):
        truedraft("generate", *SERVER, "hi", flag_name(name), value)
    assert [request[name] for request in client.requests] == list(ends)


@each_option
def test_a_prompts_file_takes_each_spelling(truedraft, client, name, option):
    spellings = (name, *option.aliases)
    lines = "\n".join(json.dumps({"prompt": "hi", key: option.low}) for key in spellings)
    assert truedraft("generate", *SERVER, "--prompts", "-", stdin=lines).errors == []
    assert [request[name] for request in client.requests] == [option.low] * len(spellings)


@each_option
def test_the_docs_give_the_options_default_and_range(name, option):
    default, low, high = getattr(SamplingParams(), name), option.low, option.high
    allowed = f"At least {low:g}" if high == math.inf else f"{low:g} to {high:g}"
    lines = OPTIONS_PAGE.read_text().replace("\N{MINUS SIGN}", "-").replace(r" \*", "").splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("| `")]
    documented = [row[1:3] for row in rows if f"`{name}`" in row[0]]
    assert [f"{default:g}", allowed] in documented, (
        f"Put the row `| `{name}` | {default:g} | {allowed} | MEANING |` in docs/options.md."
    )
