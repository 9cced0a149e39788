"""Makes a chat template for DeepSeek-V4, whose checkpoints have a Python encoder instead.

Releases differ in the wording of their prompts, so that is read from the encoder's constants.
The encoder is never run.
"""

import ast
from pathlib import Path
from string import Formatter
from typing import Any

from truedraft_cluster.structured.syntax import DSML, THINK_END, THINK_START
from truedraft_workers.models.deepseek_v4 import ENCODER_FILE
from truedraft_workers.utils.startup import SetupError

_TURNS = Path(__file__).parent / "templates" / "deepseek_v4.jinja"
_CONSTANTS = ("TOOLS_TEMPLATE", "REASONING_EFFORT_MAX", "REASONING_EFFORT_PROMPTS")
_MAX_ENCODER_BYTES = 2**18
"""Python's parser takes hundreds of bytes of memory for each."""
_SCHEMAS = "\0"
_FIELDS = {
    None: "",
    "tool_schemas": _SCHEMAS,
    "dsml_token": DSML,
    "thinking_start_token": THINK_START,
    "thinking_end_token": THINK_END,
}
_OUR_TOOLS = """## Tools

The tools listed below are yours to use. To call one or more of them, write a block of this form:

<{dsml_token}tool_calls>
<{dsml_token}invoke name="$TOOL_NAME">
<{dsml_token}parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE\
</{dsml_token}parameter>
...
</{dsml_token}invoke>
...
</{dsml_token}tool_calls>

Write a string without quotes, under `string="true"`. Write any other value as JSON, under \
`string="false"`.

If your turn opens with <think>, finish all your reasoning and write </think> first. Calls and the \
answer come only after </think>.

### Available Tool Schemas

{tool_schemas}

Call only these tools, by their exact names, with arguments that fit their schemas.
"""


def deepseek_v4_template(folder: Path | None = None) -> str:
    """Without an encoder in the folder, the wording is ours. Raises `SetupError`."""
    tools, efforts = _filled(_OUR_TOOLS), dict[str, str]()
    if folder and (folder / ENCODER_FILE).is_file():
        tools, efforts = _read_wording(folder / ENCODER_FILE)
    head, _, tail = tools.partition(_SCHEMAS)
    if "max" in efforts:
        efforts = {"xhigh": efforts["max"]} | efforts
    variables = {
        "tools_head": ascii(head),
        "tools_tail": ascii(tail),
        "effort_prompt": f"{efforts!a}.get(reasoning_effort, '')" if efforts else "''",
    }
    settings = "".join(f"{{%- set {name} = {value} -%}}\n" for name, value in variables.items())
    return settings + _TURNS.read_text(encoding="utf-8")


def _read_wording(path: Path) -> tuple[str, dict[str, str]]:
    """The section on tools, and what each reasoning effort puts before the conversation."""
    try:
        tools, strongest, efforts = map(_read_constants(path).get, _CONSTANTS)
        efforts = efforts or ({"max": strongest} if strongest else {})
        if not (
            isinstance(tools, str)
            and (tools := _filled(tools)).count(_SCHEMAS) == 1
            and isinstance(efforts, dict)
            and all(isinstance(text, str) for text in (*efforts, *efforts.values()))
        ):
            raise ValueError("they are not those of DeepSeek-V4's encoder")
        "".join((tools, *efforts.values())).encode()  # No tokenizer takes a lone surrogate.
    except (OSError, SyntaxError, ValueError, TypeError, OverflowError) as error:
        cause = str(error)
    except (RecursionError, MemoryError):  # The second is how the parser's stack overflows.
        cause = "its code is nested too deep"
    else:
        return tools, efforts
    raise SetupError(
        f"cannot read the prompts in {path}: {cause}; "
        "remove it, or start the server with --chat-template"
    )


def _read_constants(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_ENCODER_BYTES:
        raise ValueError(f"it has more than {_MAX_ENCODER_BYTES} bytes")
    found = {}
    for statement in ast.parse(path.read_bytes()).body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                if name in _CONSTANTS and value:
                    found[name] = ast.literal_eval(value)
    return found


def _filled(tools: str) -> str:
    """As by `str.format`, which would also let a field read attributes or ask for any width."""
    parts: list[str] = []
    for text, field, _, _ in Formatter().parse(tools):
        if field not in _FIELDS:
            raise ValueError(f"the section on tools has the unknown field {field!r}")
        parts += text, _FIELDS[field]
    return "".join(parts)
