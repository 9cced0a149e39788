import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from truedraft_cli.errors import CommandError
from truedraft_cli.prompts import read_prompts

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Two\nlines"}]
RECORDS = [{"id": 1, "prompt": "café\u2028crème\x85"}, {"messages": CHAT, "prompt": None}]
JSON_LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def read(folder, content, name="prompts.txt"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [prompt.content for prompt in read_prompts(path)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\n \n\n"])
def test_encodings_and_line_ends_do_not_change_the_prompts(tmp_path, encoding, line_end):
    records = line_end.join(JSON_LINES).encode(encoding)
    assert read(tmp_path, records) == [RECORDS[0]["prompt"], CHAT]
    text = line_end.join(["café\u2028crème ", "  indented", ""]).encode(encoding)
    assert read(tmp_path, text) == ["café\u2028crème", "  indented"]


@given(prompts=st.lists(st.text(), min_size=1, max_size=4))
def test_any_text_survives_json_lines(tmp_path_factory, prompts):
    lines = [json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in prompts]
    assert read(tmp_path_factory.mktemp("prompts"), "\n".join(lines)) == prompts


def test_joined_files_may_have_several_byte_order_marks(tmp_path):
    assert read(tmp_path, '\ufeff{"prompt": "a"}\n\ufeff{"prompt": "b"}\n') == ["a", "b"]


@pytest.mark.parametrize("line", ["{x | x > 0} is which set?", "[INST] Hi", "42", "prompt: hi"])
def test_plain_text_may_resemble_json(tmp_path, line):
    assert read(tmp_path, f"{line}\nnext") == [line, "next"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"prompt": "cut short', "line 1, column 12: not valid JSON"),
        ('{"prompt": "a"}\n\nplain text', "line 3, column 1: not valid JSON"),
        ('# a comment\n{"id": 1, "prompt": "a"}', "line 1, column 1: not valid JSON"),
        ("{'prompt': 'a'}", "line 1, column 2: not valid JSON"),
        ("{prompt: a}", "line 1, column 2: not valid JSON"),
        ("{“prompt”: “a”}", "line 1, column 2: not valid JSON"),
        ('"prompt": "a"}', "line 1, column 9: not valid JSON"),
        ('{\n  "prompt": "a"\n}', "one whole object a line"),
        ('[{"prompt": "a"}]', "line 1: a JSON array"),
        ('["a", "b"]', "line 1: a JSON array"),
        ('[\n"a",\n"b"\n]', "line 1: a JSON array"),
        ('{"prompt": "a"}\n"b"', "line 2: expected one object a line"),
        (
            '{"question": "a"}',
            'line 1: needs a value for "prompt" or "messages" (keys: "question")',
        ),
        ('{"prompt": "a", "messages": []}', "line 1: has both"),
        ('{"prompt": 7}', 'line 1: "prompt" must be a string'),
        ('{"messages": "a"}', 'line 1: "messages" must be a list'),
        ('{"messages": [{"role": "user"}]}', "line 1: message 1 must have"),
        ('{"messages": [{"role": "user", "content": ["a"]}]}', "line 1: message 1 must have"),
        ("tea\r\ncafé au lait".encode("cp1252"), "line 2: not UTF-8"),
        (b"PK\x03\x04\0\0\0", "not a text file"),
        ("", "holds no prompts"),
        (" \n\n", "holds no prompts"),
    ],
)
def test_a_malformed_file_is_refused_with_its_line_and_cause(tmp_path, content, cause):
    with pytest.raises(CommandError) as refusal:
        read(tmp_path, content)
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "cause"), [("prompts.JSONL", "not valid JSON"), ("prompts.csv", "is a table")]
)
def test_a_suffix_that_promises_structure_rules_out_plain_text(tmp_path, name, cause):
    with pytest.raises(CommandError, match=cause):
        read(tmp_path, "Hello", name)
