import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from truedraft_cli.output import CommandError
from truedraft_cli.prompts import read_prompts

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Two\nlines"}]
RECORDS = [{"id": 1, "prompt": "café\u2028crème\x85"}, {"messages": CHAT, "prompt": None}]
CONTENTS = [RECORDS[0]["prompt"], CHAT]
JSON_LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def read(folder, content, name="prompts.txt"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [prompt.content for prompt in read_prompts(path)]


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["unmarked", "marked"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\n \n\u00a0\n"])
def test_a_byte_order_mark_and_line_ends_do_not_change_the_prompts(tmp_path, mark, line_end):
    def saved(text):
        return mark + text.replace("\n", line_end)

    array = json.dumps(RECORDS, indent=2, ensure_ascii=False)
    assert read(tmp_path, saved(array).replace("\u00a0", "")) == CONTENTS
    assert read(tmp_path, saved("\n".join(JSON_LINES))) == CONTENTS
    text = "café\u2028crème\f世界 🎉 \n  indented\n"
    assert read(tmp_path, saved(text)) == ["café\u2028crème\f世界 🎉", "  indented"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32"])
@pytest.mark.parametrize("text", ["a", "一个问题\n", "世界你好", "Привет", JSON_LINES[0]])
def test_another_encoding_is_refused(tmp_path, encoding, text):
    with pytest.raises(CommandError, match=r"line 1: .* as UTF-8"):
        read(tmp_path, text.encode(encoding))


@pytest.mark.parametrize("name", ["prompts.txt", "prompts.json"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(RECORDS),
        json.dumps([RECORDS[0]["prompt"], RECORDS[1]], indent="\t"),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        "\n".join(JSON_LINES).replace("prompt", "Prompt").replace("messages", "MESSAGES "),
        "\n".join(JSON_LINES).replace('"role": "user"', '"Role": "User"').replace("cont", "Cont"),
    ],
    ids=["array", "array with a string", "pretty objects", "keys", "keys in messages"],
)
def test_other_layouts_of_json_give_the_same_prompts(tmp_path, name, text):
    assert read(tmp_path, text, name) == CONTENTS


def test_an_arrays_prompts_know_their_places_and_answers(tmp_path):
    path = tmp_path / "prompts.json"
    path.write_text('\n["a", "b",\n\n {"PROMPT": "c",\n"Answer": 4}]')
    assert [(each.origin.removeprefix(str(path)), each.answer) for each in read_prompts(path)] == [
        (" line 2, item 1", None),
        (" line 2, item 2", None),
        (" line 4, item 3", "4"),
    ]


def test_quoted_lines_are_json_by_the_files_name_and_otherwise_ambiguous(tmp_path):
    assert read(tmp_path, '"a\\nb"\n"c"', "prompts.jsonl") == ["a\nb", "c"]
    for text in ('"a"\nb', '"a" or "b"'):
        assert read(tmp_path, text) == text.split("\n")
    for text in ('"a"\n"b\\"c"', '"a, ""b"""', '"a",\n"b"'):
        with pytest.raises(CommandError, match="every line in quotes"):
            read(tmp_path, text)


@pytest.mark.parametrize("command", ["generate", "parity", "bench"])
def test_every_command_refuses_a_bad_file_before_it_starts(truedraft, launches, tmp_path, command):
    path = tmp_path / "prompts.txt"
    path.write_text('[\r\n"a",\r\n7]', encoding="utf-8-sig")
    (line,) = truedraft(command, "--model", "target", "--prompts", path).errors
    assert f"{path} line 3, item 2: expected a string" in line and launches == []


@given(prompts=st.lists(st.text(), min_size=1, max_size=4))
def test_any_text_survives_json_lines(tmp_path_factory, prompts):
    lines = [json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in prompts]
    assert read(tmp_path_factory.getbasetemp(), "\n".join(lines)) == prompts


def test_json_lines_may_start_with_a_string(tmp_path):
    assert read(tmp_path, '"a"\n{"prompt": "b"}') == ["a", "b"]


def test_joined_files_may_have_several_byte_order_marks(tmp_path):
    assert read(tmp_path, '\ufeff{"prompt": "a"}\n\ufeff{"prompt": "b"}\n') == ["a", "b"]


@pytest.mark.parametrize(
    "line", ["{x | x > 0} is which set?", "[INST] Hi", "[1] Cite", "42", "prompt: hi"]
)
def test_plain_text_may_resemble_json(tmp_path, line):
    assert read(tmp_path, f"{line}\nnext") == [line, "next"]


@pytest.mark.parametrize("line", ['{"a": 1} is this valid?', "[1, 2, 3]", "['a', 'b'] sorted"])
def test_a_later_line_of_plain_text_may_quote_json(tmp_path, line):
    assert read(tmp_path, f"first\n{line}") == ["first", line]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"prompt": "cut short', "line 1, column 12: not valid JSON"),
        ('{"prompt": "a"}\n\nplain text', "line 3, column 1: not valid JSON"),
        ('{"prompt": "a"}\n# a comment', "(Expecting value at '# a comment')"),
        ('# a comment\n{"id": 1, "prompt": "a"}', "line 1, column 1: not valid JSON"),
        ('// mine\n[\n"a"\n]', "line 1, column 1: not valid JSON"),
        ('```json\n["a", "b"]\n```', "line 1, column 1: not valid JSON"),
        ("{'prompt': 'a'}", "line 1, column 2: not valid JSON"),
        ("{prompt: a}", "line 1, column 2: not valid JSON"),
        ("{id: 1, prompt: a}", "line 1, column 2: not valid JSON"),
        ("{“prompt”: “a”}", "line 1, column 2: not valid JSON"),
        ('{"prompt": "a\n{"prompt": "b"}', "control character at the end of the line"),
        ('{"prompt": "a"\n{"prompt": "b"}', "in the value that starts on line 1"),
        ('{"prompt": "a"},\n{"prompt": "b"}', "line 1, column 16: not valid JSON"),
        ('[\n"a"\n"b"\n]', "line 3, column 1: not valid JSON"),
        ('[\n"a",\n]', "not valid JSON"),
        ('{"prompt": "a", "prompt": "b"}', 'line 1: has "prompt" twice'),
        ('["a"]\n["b"]', "line 2: more follows a JSON array"),
        ('[["a"]]', "line 1, item 1: expected a string or an object"),
        ("[1, 2]\n", "line 1, item 1: expected a string or an object"),
        ('{"prompt": "a"}\n7', "line 2: expected a string or an object"),
        ('{"prompts": ["a"]}', '(keys: "prompts")'),
        ('{"prompt": "a", "Prompt": "b"}', 'line 1: has "prompt" twice'),
        ('{"messages": [{"role": "a", "Role": "b"}]}', 'message 1: has "role" twice'),
        pytest.param('{"prompt": ' + "[" * 10**5, "nesting too deep", id="deep"),
        pytest.param('{"id": ' + "1" * 10**4 + "}", "a number too long", id="long"),
        ("[]", "holds no prompts"),
        (b"a\rb\r\xe9", "line 3: not UTF-8 text"),
        (b"tea\n" + "coffee\n".encode("utf-16-le"), "line 2: has the control code U+0000"),
        ("a\nこんにちは".encode("iso-2022-jp"), "line 2: has the control code U+001B"),
        ("a\r\n\x1a", "line 2: has the control code U+001A"),
        (b"tea\n" + "coffee\n".encode("utf-16"), "line 2: not UTF-8 text"),
        (b"\xef\xbb\xbfa\nb\n\xe9", "line 3: not UTF-8 text"),
        (
            '{"question": "a"}',
            'line 1: needs a value for "prompt" or "messages" (keys: "question")',
        ),
        ('{"prompt": "a", "messages": []}', "line 1: has both"),
        ('{"prompt": 7}', 'line 1: "prompt" must be a string'),
        ('{"messages": "a"}', 'line 1: "messages" must be a list'),
        ('{"messages": [{"role": "user"}]}', "line 1: message 1 must have"),
        ("tea\r\ncafé au lait".encode("cp1252"), "line 2: not UTF-8"),
        ("a\nこんにちは".encode("shift-jis"), "line 2: not UTF-8 text"),
        (b"\x1f\x8b\x08\0", "line 1: not UTF-8 text"),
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
