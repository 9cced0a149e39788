"""Calls as each family with tags writes them, spelled out apart from the product's own tables."""

import json

TAG_FORMATS = ("qwen-xml", "dots", "deepseek-v4", "muse")
DSML = "\uff5cDSML\uff5c"
NEXT = "<|eom|><|start|>assistant"


def block(tool_format, name="f", /, **arguments):
    """A string goes in as it is, and anything else as JSON."""
    tags = "".join(_parameter(tool_format, key, value) + "\n" for key, value in arguments.items())
    if tool_format == "qwen-xml":
        return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"
    prefix, outer = {
        "dots": ("", "dots_function_call"),
        "deepseek-v4": (DSML, "tool_calls"),
        "muse": ("atem:", "function_calls"),
    }[tool_format]
    invoke = f'<{prefix}invoke name="{name}">\n{tags}</{prefix}invoke>'
    return f"<{prefix}{outer}>\n{invoke}\n</{prefix}{outer}>"


def turn(tool_format, *calls):
    """A reply of nothing but calls, each a name and arguments."""
    blocks = [block(tool_format, name, **arguments) for name, arguments in calls]
    if tool_format == "muse":
        names = (name for name, _ in calls)
        return NEXT.join(f" to={n}<|message|>{b}" for n, b in zip(names, blocks, strict=True))
    return "\n".join(blocks).replace(f"</{DSML}tool_calls>\n<{DSML}tool_calls>\n", "")


def _parameter(tool_format, key, value):
    is_string = isinstance(value, str)
    text = value if is_string else json.dumps(value, ensure_ascii=False)
    return {
        "qwen-xml": f"<parameter={key}>\n{text}\n</parameter>",
        "dots": f'<parameter name="{key}">\n{text}\n</parameter>',
        "deepseek-v4": (
            f'<{DSML}parameter name="{key}" string="{json.dumps(is_string)}">'
            f"{text}</{DSML}parameter>"
        ),
        "muse": f'<atem:parameter name="{key}">{text}</atem:parameter>',
    }[tool_format]
