"""A schema's patterns, from the syntax of JavaScript and Python to that of Rust's `regex` crate."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

from llguidance import regex_to_lark

_ANYTHING = "(?s:.*)"
_ESCAPE = r"""\\(?:
    [pPux]\{[^}]{0,64}\} | u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}
    | u[0-9a-fA-F]{4} | U[0-9a-fA-F]{8} | x[0-9a-fA-F]{2} | [cpP][A-Za-z]
    | k<\w{1,64}> | [1-9]\d* | .
)"""
_IN_CLASS = re.compile(rf"\[:\^?[a-z]{{1,8}}:\] | {_ESCAPE} | .", re.VERBOSE | re.DOTALL)
_TOKEN = re.compile(
    rf"""(
        \[\^\](?!\]) | \[\^?\]?(?:\[:\^?[a-z]{{1,8}}:\]|\\.|[^\]])*+\]? | {_ESCAPE}
        | \(\?P=\w{{1,64}}\) | \(\?[a-zA-Z-]{{1,8}}\)
        | \((?:\?(?:<?[=!]|P?<\w{{1,64}}>|[a-zA-Z-]{{0,8}}:))? | .
    )((?:[*+?]|\{{(?:\d{{1,18}}|\d{{0,18}},\d{{0,18}})\}})*)""",
    re.VERBOSE | re.DOTALL,
)
_ONLY_RUST = re.compile(r"\(\?[A-Za-z-]{0,8}x|&&\[")
_FLAGS = re.compile(r"\(\?[a-zA-Z-]+\)")
_BACKREFERENCE = re.compile(r"\\[1-9]|\\k<|\(\?P=")
_NOT_IN_RUST = re.compile(r"\\(?:u[dD][89a-fA-F]|[^\WaftnrvxuUdDsSwWpP])")
"""Half of a surrogate pair, or a letter that JavaScript lets a backslash stand before."""
_A_SET = re.compile(r"\\[dwsDWSpP]|\[:")
_ONE_CHARACTER = re.compile(r"[^\\()^$.]|\[.*|\\[^bBAzZk1-9].*", re.DOTALL)
_ASCII_ATOM = re.compile(r"[\w -]|\\[\Wdw]|\[(?:[\w-]|\\[dwx]\{?|\})+\]", re.ASCII)
_LOOKS = ("(?=", "(?!", "(?<=", "(?<!")
_STARTS, _ENDS = ("^", r"\A"), ("$", r"\z", r"\Z")
_DEEPEST = 64
_MOST_COMPARED = 32


@dataclass(frozen=True, slots=True)
class _Item:
    text: str
    """An atom, or what opens a group."""
    repeat: str
    group: list[list["_Item"]] | None = None


class Pattern:
    """A text fits if all `parts` are found in it. Unless `is_exact`, more fit than should."""

    def __init__(self, source: str) -> None:
        self.is_exact = True
        self.parts = [source]
        # `.` leaves out more line ends in JavaScript.
        self._dot = "." if re.search(r"\(\?[a-zA-Z]{0,8}s", source) else r"[^\n\r\u2028\u2029]"
        # A malformed pattern is left for llguidance to refuse.
        if not _ONLY_RUST.search(source) and (choices := _parse(source)):
            if len(choices) == 1:
                self._take_lookaheads(choices[0])
            self.parts[0] = self._choices(choices, True, True)

    def _take_lookaheads(self, items: list[_Item]) -> None:
        """Lookaheads at the very start become patterns of their own."""
        if not items or items[0].text not in _STARTS:
            return
        taken = 1
        for item in items[1:]:
            if item.text not in _LOOKS[:2] or item.repeat or item.group is None:
                break
            taken += 1
            if item.text == "(?=":
                self.parts.append(f"^(?:{self._choices(item.group, True, True)})")
            elif len(item.group) == 1 and (opposite := _opposite(item.group[0])):
                self.parts.append(opposite)
            else:
                self.is_exact = False
        del items[1:taken]

    def _choices(self, choices: list[list[_Item]], at_start: bool, at_end: bool) -> str:
        written = []
        for items in choices:
            solid = [
                index
                for index, item in enumerate(items)
                if item.text not in _STARTS + _ENDS and not _FLAGS.fullmatch(item.text)
            ]
            first, last = (solid[0], solid[-1]) if solid else (len(items), -1)
            each = (
                self._item(item, at_start and index <= first, at_end and index >= last)
                for index, item in enumerate(items)
            )
            written.append("".join(each))
        return "|".join(written)

    def _item(self, item: _Item, at_start: bool, at_end: bool) -> str:
        text, repeat = item.text, item.repeat.replace("{,", "{0,")
        # llguidance takes an anchor only where nothing can lie beyond it.
        at_start, at_end = at_start and not repeat, at_end and not repeat
        if text in _STARTS and at_start:
            return "^"
        if text in _ENDS and at_end:
            return "$"
        if text in (*_STARTS, *_ENDS, *_LOOKS, r"\b", r"\B"):
            self.is_exact = False
            return ""
        if _BACKREFERENCE.match(text):
            self.is_exact = False
            return _ANYTHING
        if len(repeat) > 1 and repeat[-1] == "+":
            self.is_exact, repeat = False, repeat[:-1]
        if item.group is not None:
            opening = "(?:" if text.endswith(">") else text
            return f"{opening}{self._choices(item.group, at_start, at_end)}){repeat}"
        if _NOT_IN_RUST.search(atom := self._dot if text == "." else _atom(text)):
            self.is_exact = False
            return f"(?s:.?){repeat}"
        return atom + repeat


def for_whole_text(pattern: str) -> str | None:
    """One of a `Pattern`'s parts without anchors, as a Lark regex. None if one is in a group."""
    written = []
    for items in _parse(pattern) or ():
        start = "" if items and items[0].text == "^" else _ANYTHING
        end = "" if items and items[-1].text == "$" else _ANYTHING
        written.append(f"{start}{_spell([i for i in items if i.text not in ('^', '$')])}{end}")
    whole = "|".join(written)
    if not written or any(text in ("^", "$") for text, _ in _TOKEN.findall(whole)):
        return None
    return f"/{regex_to_lark(whole, 'dw')}/"


def start_apart(patterns: list[str]) -> bool:
    """Whether their first characters show that no text fits two of them."""
    if len(patterns) < 2:
        return True
    starts = (list(_first_characters(pattern)) for pattern in patterns)
    return len(patterns) <= _MOST_COMPARED and all(
        any(ours.isdisjoint(theirs) for ours, theirs in zip(one, other, strict=False))
        for one, other in combinations(starts, 2)
    )


def ignores_case(pattern: str) -> bool:
    """Rust then folds each class, which for a large one takes milliseconds."""
    return bool(re.search(r"\(\?[a-zA-Z]{0,8}i", pattern))


def compiling_cost(pattern: str) -> float:
    """The cost in a `Document`'s steps. Rust expands every counted repetition."""

    def length(choices: list[list[_Item]]) -> float:
        return sum(
            (1 if item.group is None else length(item.group))
            * math.prod(max(1.0, float(n)) for n in re.findall(r"(\d+),?}", item.repeat))
            for items in choices
            for item in items
        )

    choices = _parse(pattern)
    atoms = len(pattern) if choices is None else length(choices)
    folding = 1024 * pattern.count("[") * ignores_case(pattern)
    return 64 + folding + atoms * (16 if r"\p" in pattern.lower() else 2)


def _parse(source: str) -> list[list[_Item]] | None:
    choices: list[list[_Item]] = [[]]
    opened: list[tuple[str, list[list[_Item]]]] = []
    for token in _TOKEN.finditer(source):
        text, repeat = token.groups()
        opens = text[0] == "(" and text[-1] != ")"
        if ((opens or text == "|") and repeat) or len(opened) > _DEEPEST:
            return None
        if opens:
            opened.append((text, choices))
            choices = [[]]
        elif text == "|":
            choices.append([])
        elif text != ")":
            choices[-1].append(_Item(text, repeat))
        elif opened:
            group, (text, choices) = choices, opened.pop()
            choices[-1].append(_Item(text, repeat, group))
        else:
            return None
    return None if opened or (len(source) - len(source.rstrip("\\"))) % 2 else choices


def _spell(items: list[_Item]) -> str:
    return "".join(
        item.text
        + ("" if item.group is None else "|".join(map(_spell, item.group)) + ")")
        + item.repeat
        for item in items
    )


def _opposite(items: list[_Item]) -> str | None:
    """Negates the few kinds of lookahead that pydantic's decimals and zod's addresses have."""
    items = items[1:] if items and items[0].text == "^" else items
    anywhere = bool(items) and items[0] == _Item(".", "*")
    items = items[anywhere:]
    if not items or not _ONE_CHARACTER.fullmatch(items[0].text):
        return None
    one, atom = _Item(items[0].text, ""), _atom(items[0].text)
    other = f"[^{atom if len(atom) > 1 else _member(atom)}]"
    if items == [one]:
        return f"^{other}*$" if anywhere else f"^$|^{other}"
    if anywhere and items == [one, one]:
        return f"^(?:{other}|{atom}{other})*{atom}?$"
    if not anywhere and items == [_Item(one.text, "*"), _Item("$", "")]:
        return other
    return None


def _first_characters(pattern: str) -> Iterator[set[str]]:
    choices = _parse(pattern)
    if not choices or len(choices) > 1 or choices[0][:1] != [_Item("^", "")]:
        return
    for item in choices[0][1:_MOST_COMPARED]:
        if item.text == "$":
            yield {""}
        if not _ASCII_ATOM.fullmatch(item.text) or re.match(r"[*?]|\{0", item.repeat):
            return
        try:
            fits = re.compile(re.sub(r"\\x\{(..)\}", r"\\x\1", item.text), re.ASCII)
        except re.error:
            return
        yield set(fits.findall(bytes(range(128)).decode()))
        if item.repeat:
            return


def _atom(text: str) -> str:
    if text == "[^]":
        return r"[\s\S]"
    if text[0] == "[":
        return _class(text) if len(text) > 2 and text[-1] == "]" else text
    if text[0] == "(":
        return text
    character = _character(text)
    if character is None:
        return text
    return "\\" + character if character in r"\.+*?()|[]{}^$" else character


def _class(text: str) -> str:
    """Rust gives a meaning to `[`, `&&`, `--` and `~~` in a class, and refuses `[\\w-.]`."""
    opening = "[^" if text[1] == "^" else "["
    members, written, index = _IN_CLASS.findall(text[len(opening) : -1]), [], 0
    while index < len(members):
        low, dash, high = [*members[index : index + 3], "", ""][:3]
        is_range = dash == "-" and high and not _A_SET.match(low) and not _A_SET.match(high)
        written.append(f"{_member(low)}-{_member(high)}" if is_range else _member(low))
        index += 3 if is_range else 1
    return f"{opening}{''.join(written)}]"


def _member(text: str) -> str:
    character = "\b" if text == r"\b" else _character(text)
    if character is None:
        return text
    return character if character.isalnum() else f"\\x{{{ord(character):02x}}}"


def _character(text: str) -> str | None:
    """What it stands for, unless Rust reads it in the same way."""
    if len(text) == 1:
        return text
    if text[0] != "\\":
        return None
    if not (text[1].isascii() and text[1].isalnum()):
        return text[1]
    if len(text) == 12 and text[1] == "u" and text[2] != "{":
        return bytes.fromhex(text.replace("\\u", "")).decode("utf-16-be")
    if len(text) == 3 and text[1] == "c":
        return chr(ord(text[2]) % 32)
    return "\0" if text == r"\0" else None
