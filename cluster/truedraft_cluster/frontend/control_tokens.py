"""Keeps users' text apart from the control tokens that a chat template writes.

The template's own text is marked, and what it is given is left alone. Escaping users' text would
not do: templates trim, join and replace it, and could thereby put a token together.
"""

import random
import re
from collections.abc import Collection, Iterator, Mapping, Set
from dataclasses import dataclass

import jinja2
from tokenizers import AddedToken, Encoding, Tokenizer

from truedraft_cluster.structured.syntax import MARKERS, WHITESPACE

_ROLES = ("system", "user", "assistant", "tool")
MARK = "\ud800"
"""Comes before a control token. It is a lone surrogate, which no request may hold."""
_PIECE_MARK = "\ud801"
"""Comes before text that may begin one, as in `'<|' + role + '|>'`."""

# Models are trained on these even where their template never writes them.
# Mistral's are special tokens, and would seem to be pieced together by any template that has "[".
_KNOWN_MARKERS = (*(m for m in MARKERS if m.startswith("<")), "<tool_response>", "</tool_response>")
_BRACKETED = re.compile(r"\W.*\w.*\W|<\|.*\|>")
_FORMAT_FIELD = r"%s|\{\w*\}"
_TRIMMING_TAG = re.compile(r"\{[{%#]-")
_RARE_IDEOGRAPHS = range(0x20000, 0x2A6D7)
_JINJA = jinja2.Environment(keep_trailing_newline=True)


@dataclass(frozen=True, slots=True)
class Rendered:
    text: str
    marks: Set[int]
    """Where in the text the template's own control tokens start."""

    def without_typed_ending(self) -> str:
        """The text, cut within its last marker if it ends in one that a user wrote."""
        text = self.text.rstrip(WHITESPACE)
        typed = any(text.endswith(m) and len(text) - len(m) not in self.marks for m in MARKERS)
        return text[:-1] if typed else self.text


class ControlTokens:
    """Marks the control tokens that one template writes, and tokenizes what it rendered."""

    def __init__(self, tokenizer: Tokenizer, source: str, named: Collection[str]) -> None:
        """`named` has the tokens that the template gets as variables, such as `eos_token`."""
        self._tokenizer = tokenizer
        lexed = [(kind, text, _literal(kind, text)) for _, kind, text in _JINJA.lex(source)]
        literals = {literal for _, _, literal in lexed if literal}
        written = "\0".join(literals)

        added: dict[int, AddedToken] = tokenizer.get_added_tokens_decoder()
        for name in named:
            if (id_ := tokenizer.token_to_id(name)) is not None and not _is_word(name):
                added.setdefault(id_, AddedToken(name, normalized=False))
        names = {id_: token.content.strip() for id_, token in added.items()}
        flagged = (token.content for token in added.values() if token.special)
        special = {name.strip() for name in (*flagged, *named) if not _is_word(name)}
        bracketed = set(filter(_BRACKETED.fullmatch, names.values()))
        cuts = set(_pieced({*special, *bracketed, *_KNOWN_MARKERS}, literals))
        pieced, heads = {token for token, _ in cuts}, {head for _, head in cuts}
        control = {*special, *_KNOWN_MARKERS, *pieced, *(n for n in bracketed if n in written)}
        self._control = {id_: added[id_] for id_, name in names.items() if name in control}

        self._token_start = re.compile(f"(?={_any_of(control)})")
        self._pieced_start = re.compile(f"{_PIECE_MARK}(?={_any_of(pieced)})")
        piece_start = re.compile(rf"(?=(?:{_any_of(heads)})(?:\Z|{_FORMAT_FIELD}))")
        parts = []
        for kind, text, literal in lexed:
            marked = self.mark(piece_start.sub(_PIECE_MARK, literal))
            if marked != literal:
                parts.append(marked if kind == "data" else ascii(marked))
            else:
                # The lexer drops the space before such a tag, which may keep it from a brace.
                parts.append(f" {text}" if kind != "data" and _TRIMMING_TAG.match(text) else text)
        self.marked_source = "".join(parts)
        self._plain = _PlainTokenizer(tokenizer, added, self._control)

    def mark(self, trusted: str) -> str:
        return self._token_start.sub(MARK, trusted)

    def read_marks(self, marked: str) -> Rendered:
        parts = self._pieced_start.sub(MARK, marked).replace(_PIECE_MARK, "").split(MARK)
        marks, position = set(), 0
        for part in parts[:-1]:
            position += len(part)
            marks.add(position)
        return Rendered("".join(parts), marks)

    def encode(self, text: str, marks: Set[int]) -> list[int]:
        """Tokenizes as usual, except that a control token without a mark stays plain text."""
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        found: list[int] = encoding.ids
        ids: list[int] = []
        first = start = 0
        before, is_typed = None, False
        for index, id_ in enumerate(found):
            if (token := self._control.get(id_)) is None:
                continue
            left, right = encoding.token_to_chars(index) or (0, 0)
            if right - len(text[left:right].lstrip()) not in marks:
                is_typed = True
                continue
            stretch = found[first:index]
            ids += self._plain.encode(text[start:left], before, token) if is_typed else stretch
            ids.append(id_)
            first, start, before, is_typed = index + 1, right, token, False
        return ids + (self._plain.encode(text[start:], before, None) if is_typed else found[first:])


class _PlainTokenizer:
    """The same tokenizer without its control tokens. The vocabulary is shared, not copied."""

    def __init__(
        self, full: Tokenizer, added: Mapping[int, AddedToken], control: Mapping[int, AddedToken]
    ) -> None:
        self._control = control
        self._tokenizer = plain = Tokenizer(full.model)
        plain.normalizer, plain.pre_tokenizer = full.normalizer, full.pre_tokenizer
        # SentencePiece treats the start of a text apart, so a token that nobody can guess stands in
        # for the one before. Like that one, it is matched either before or after normalizing.
        self._stand_ins = {
            normalized: "".join(map(chr, random.SystemRandom().sample(_RARE_IDEOGRAPHS, 8)))
            for normalized in (False, True)
        }
        kept = {id_: token for id_, token in added.items() if id_ not in control}
        plain.add_tokens(list(kept.values()))
        plain.add_tokens([AddedToken(text, normalized=n) for n, text in self._stand_ins.items()])
        self._full_ids = {plain.token_to_id(token.content): id_ for id_, token in kept.items()}

    def encode(self, text: str, before: AddedToken | None, after: AddedToken | None) -> list[int]:
        """Tokenizes the text between two control tokens."""
        text = text.rstrip() if after and after.lstrip else text
        if before:
            text = self._stand_ins[before.normalized] + (text.lstrip() if before.rstrip else text)
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        ids: list[int] = []
        for index, id_ in enumerate(encoding.ids):
            if index or not before:
                ids += self._spelled(id_, text, encoding, index)
        return ids

    def _spelled(self, id_: int, text: str, encoding: Encoding, index: int) -> list[int]:
        if id_ in self._full_ids or id_ not in self._control:
            return [self._full_ids.get(id_, id_)]
        # The base vocabulary has this control token too, so it must be spelled out, unless it
        # stands for unknown characters here.
        content = self._control[id_].content
        left, right = encoding.token_to_chars(index) or (0, 0)
        if content not in text[left:right]:
            return [id_]
        return [token.id for letter in content for token in self._tokenizer.model.tokenize(letter)]


def _is_word(token: str) -> bool:
    """A mark before a word, a space or one character would break the template's keys and roles."""
    return re.fullmatch(r"[a-z]*|.", token.strip()) is not None


def _literal(kind: str, text: str) -> str:
    """The text that a lexeme of the template stands for."""
    if kind == "string":
        return text[1:-1].encode("ascii", "backslashreplace").decode("unicode-escape")
    return text if kind == "data" else ""


def _pieced(tokens: Set[str], literals: Set[str]) -> Iterator[tuple[str, str]]:
    """The tokens that a template may join from pieces, each with its first piece."""
    pieces = {piece for literal in literals for piece in re.split(_FORMAT_FIELD, literal)}
    joined = "\0".join(("", *pieces, ""))
    middles = {piece.lower() for piece in (*pieces, *_ROLES, "")}
    heads = {token[:cut] for token in tokens for cut in range(1, len(token))}
    heads = {head for head in heads if head + "\0" in joined}
    for token in tokens:
        for cut in range(1, len(token)):
            if token[:cut] in heads and any(
                token[cut:end].lower() in middles and "\0" + token[end:] in joined
                for end in range(cut, len(token))
            ):
                yield token, token[:cut]


def _any_of(texts: Set[str]) -> str:
    return "|".join(map(re.escape, texts)) or "(?!)"
