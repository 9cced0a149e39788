"""Builds one Lark grammar for a whole reply: its reasoning, tool calls and constrained answer.

The grammar allows only what the reply's parser takes apart in the same way. llguidance's lexer
never backs up, so wherever two lexemes can start alike, the longer must exclude the shorter.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from llguidance import regex_to_lark

from truedraft_cluster.protocol.errors import InvalidRequestError, blaming
from truedraft_cluster.protocol.json_input import parse_json
from truedraft_cluster.protocol.limits import MAX_FORCED_CHARACTERS, MAX_GRAMMAR_CHARACTERS
from truedraft_cluster.protocol.request import Constraint, JsonObject, JsonSchema, OneOf, Regex
from truedraft_cluster.structured.json_schema.forms import regex_forces_much
from truedraft_cluster.structured.json_schema.merge import read_schema
from truedraft_cluster.structured.reply_parser import ReplyShape
from truedraft_cluster.structured.syntax import (
    ANSWER_GAP,
    CALL_ID,
    MESSAGE_BODY,
    MESSAGE_END,
    MESSAGE_MARKERS,
    MESSAGE_START,
    RECIPIENT,
    SENDER,
    THINK_END,
    THINK_START,
    TO_SELF,
    TO_USER,
    JsonSyntax,
    TagSyntax,
)
from truedraft_cluster.structured.tag_grammar import (
    ANY_TEXT,
    NO_TEXT,
    Rules,
    function_rules,
    literal,
)
from truedraft_cluster.structured.tools import Calls, arguments_schema, describe_parameters

_WHITESPACE = r"/[ \t\r\n]*/"
_GAP = rf"/[ \n]{{0,{len(ANSWER_GAP)}}}/"
_ANY_OBJECT = read_schema({"type": "object"}, "an object", 0)


class _MessageRules:
    """Writes the rules for a reply of addressed messages, which `MessageSplitter` reads."""

    def __init__(self, rules: Rules) -> None:
        if missing := [marker for marker in MESSAGE_MARKERS if rules.if_spelled(marker)]:
            raise InvalidRequestError(
                "a constraint, or a forced or strict tool call, needs the tokens of the muse "
                f"reasoning format, and this model has no {missing[0]}"
            )
        self._rules = rules
        self._next = f"{rules.marker(MESSAGE_END)} {rules.marker(MESSAGE_START)} {literal(SENDER)}"

    def after_reasoning(self, rest: str) -> str:
        return f"({self._to(TO_SELF, ANY_TEXT)} {self._next})* {rest}"

    def answer(self, body: str) -> str:
        return self._to(TO_USER, body)

    def calls(self, calls: Calls, blocks: Sequence[str]) -> str:
        """`blocks` has a call to each tool."""
        each = (self._to(tool.name, block) for tool, block in zip(calls.tools, blocks, strict=True))
        call = self._rules.add("call", " | ".join(each))
        return f"{call} ({self._next} {call})*" if calls.parallel else call

    def text_and_calls(self, calls: Calls, rule: str) -> str:
        text = ANY_TEXT
        for start in self._rules.if_spelled(calls.syntax.start):
            text = self._rules.add("TEXT", f"{text} & ~({ANY_TEXT} {start} {ANY_TEXT})")
        return f"({self.answer(text)} ({self._next} {rule})? | {rule})"

    def _to(self, recipient: str, body: str) -> str:
        return f"{literal(f' {RECIPIENT}{recipient}')} {self._rules.marker(MESSAGE_BODY)} {body}"


@dataclass(frozen=True, slots=True)
class Grammar:
    lark: str
    warnings: tuple[str, ...] = ()
    """One for each part of a schema that it does not enforce."""


def build_grammar(
    constraint: Constraint | None, shape: ReplyShape, end_ids: Collection[int] = ()
) -> Grammar | None:
    """Returns None if the reply needs no grammar. `end_ids` end it too, but are not EOS tokens."""
    if constraint is None and not shape.guided:
        return None
    rules = Rules(shape.marker_ids)
    with blaming("tools" if shape.calls else "constraint"):
        return Grammar(_Builder(shape, rules).build(constraint, end_ids), rules.warnings)


class _Builder:
    def __init__(self, shape: ReplyShape, rules: Rules) -> None:
        self._shape = shape
        self._rules = rules
        self._rules.may_force = not shape.has_special_tags

    def build(self, constraint: Constraint | None, end_ids: Collection[int]) -> str:
        calls = self._shape.calls
        gap = _GAP
        if isinstance(constraint, Regex | OneOf):
            # These may start with whitespace, which only a fixed gap keeps apart.
            gap = literal(ANSWER_GAP)
        first = later = ""
        if constraint is not None:
            with blaming("constraint"):
                first, later = self._answer(constraint)
        messages = _MessageRules(self._rules) if self._shape.reasoning == "messages" else None
        if messages and calls and isinstance(calls.syntax, TagSyntax) and calls.syntax.addressed:
            rule = self._addressed(messages, calls, calls.syntax, first)
            return self._rules.grammar(messages.after_reasoning(rule))
        if calls and calls.required:
            rule = self._calls(calls, may_be_bare=True)
            if constraint is not None:
                # A branch that no text can enter gets a bad constraint compiled, and so refused.
                rule = f"({rule} | {self._rules.add('NOTHING', NO_TEXT)} {first})"
            first = later = rule
        elif calls and constraint is not None:
            rule = self._calls(calls, may_be_bare=False)
            first, later = f"({first} | {rule})", f"({later} | {rule})"
        elif calls:
            first = later = self._text_and_calls(calls)
            gap = ""

        if messages:
            return self._rules.grammar(messages.after_reasoning(messages.answer(first)))
        start = first
        if self._shape.reasoning != "none":
            start = f"{self._rules.text_until('thought', ANY_TEXT, THINK_END)} {gap} {later}"
        if self._shape.reasoning == "possible":
            is_free = bool(calls and calls.are_taught and not calls.required) and constraint is None
            start = f"{self._opening_of_thought(is_free)} {start} | {first}"
        if end_ids and calls and calls.are_taught:
            # Plain answers are under this grammar too, and must end as they would without it.
            start = f"({start}) <[{','.join(map(str, sorted(end_ids)))}]>?"
        return self._rules.grammar(start)

    def _answer(self, constraint: Constraint) -> tuple[str, str]:
        """The answer at the start of the reply, and after reasoning."""
        match constraint:
            case JsonSchema(text, strict):
                what = "the JSON schema"
                _check_size(len(text), what)
                root = parse_json(text, what)
                if not isinstance(root, dict) and root is not True:
                    raise InvalidRequestError(f"{what} must be a JSON object")
                rule = self._rules.json("answer", read_schema(root, what, len(text)), what, strict)
                return rule, rule
            case JsonObject():
                rule = self._rules.json("answer", _ANY_OBJECT, "JSON mode")
                return rule, rule
            case Regex(pattern):
                answer = self._rules.add("ANSWER", _regex(pattern), "the regex")
                self._rules.may_force &= not regex_forces_much(pattern)
            case OneOf(choices):
                answer = self._rules.add("ANSWER", _choices(choices), "the choices")
                self._rules.may_force &= max(map(len, choices)) <= MAX_FORCED_CHARACTERS
        calls = self._shape.calls
        call_start = self._rules.if_spelled(calls.syntax.start) if calls else []
        return (
            self._rules.add("FIRST", _not_starting(answer, call_start + self._think_start())),
            self._rules.add("LATER", _not_starting(answer, call_start)),
        )

    def _addressed(
        self, messages: _MessageRules, calls: Calls, syntax: TagSyntax, answer: str
    ) -> str:
        start, end = self._rules.marker(syntax.start), self._block_end(syntax)
        functions = function_rules(self._rules, calls, syntax)
        rule = messages.calls(calls, [f"{start} {function} {end}" for function in functions])
        if not answer:
            return rule if calls.required else messages.text_and_calls(calls, rule)
        lead = self._rules.add("NOTHING", NO_TEXT) if calls.required else ""
        return f"({rule} | {lead} {messages.answer(answer)})"

    def _calls(self, calls: Calls, may_be_bare: bool) -> str:
        syntax = calls.syntax
        call, start = self._call(calls), self._rules.marker(syntax.start)
        if isinstance(syntax, JsonSyntax) and syntax.is_run:
            if may_be_bare:
                starts = " | ".join(map(self._rules.marker, syntax.markers))
                start = f"({starts})?" if calls.tagged else ""
            opening, closing = _brackets(syntax)
            rule = f"{start} {opening} {call} {_more(calls, call)} {closing}"
            return self._rules.add("calls", rule)
        call = f"{start} {call}"
        shared = isinstance(syntax, TagSyntax) and syntax.shares_markers
        return self._rules.add("calls", f"{call} {'' if shared else _more(calls, call)}")

    def _text_and_calls(self, calls: Calls) -> str:
        syntax = calls.syntax
        call = self._call(calls)
        if isinstance(syntax, JsonSyntax) and syntax.is_run:
            return self._text_or_run(calls, syntax, call)
        if isinstance(syntax, JsonSyntax) and syntax.is_taught:
            heads = [literal(syntax.name_head(tool.name)) for tool in calls.tools]
            text, preface = self._text(syntax, heads)
            # No text follows, since a model that was not trained to stop would make up the results.
            more = _more(calls, f"{self._rules.marker(syntax.start)} {call}")
            bare = self._objects("bare", calls, syntax, lead=_GAP)
            return self._rules.add("reply", f"{text} | {preface} {call} {more} | {bare}")
        text, preface = self._text(syntax, [])
        marked = f"{preface} {call}"
        if not syntax.end:
            marked += " " + _more(calls, f"{self._rules.marker(syntax.start)} {call}")
        elif calls.parallel:
            between = self._rules.text_until("between", ANY_TEXT, syntax.start)
            marked += f" ({between} {call})* {ANY_TEXT}"
        return self._rules.add("reply", f"{text} | {marked}")

    def _text_or_run(self, calls: Calls, syntax: JsonSyntax, call: str) -> str:
        """One run of calls ends the reply. At the very start it needs no marker."""
        opening, closing = _brackets(syntax)
        other = self._rules.if_spelled(syntax.other_start) if syntax.other_start else []
        skipped = [f"({text} {_WHITESPACE})?" for text in (*other, opening) if text]
        heads = [" ".join((*skipped, literal(syntax.name_head(t.name)))) for t in calls.tools]
        text, preface = self._text(syntax, heads)
        lead = " ".join(filter(None, (_GAP, *(f"{start}?" for start in other), opening)))
        bare = self._objects("bare", calls, syntax, lead)
        run = f"({preface} {opening} {call} | {bare}) {_more(calls, call)} {closing}"
        return self._rules.add("reply", f"{text} | {run}")

    def _text(self, syntax: JsonSyntax | TagSyntax, not_text: list[str]) -> tuple[str, str]:
        """Free text, and such text up to the marker that starts a call."""
        starts = self._think_start() + not_text
        text = self._rules.add("TEXT", _not_starting(ANY_TEXT, starts, after=_WHITESPACE))
        return text, self._rules.text_until("preface", text, syntax.start)

    def _call(self, calls: Calls) -> str:
        """What follows the start marker."""
        syntax = calls.syntax
        if isinstance(syntax, TagSyntax):
            call = self._rules.add("call", " | ".join(function_rules(self._rules, calls, syntax)))
            repeat = "+" if calls.parallel and syntax.shares_markers else ""
            return f"{call}{repeat} {self._block_end(syntax)}"
        for index, tool in enumerate(calls.tools):
            schema = arguments_schema(tool) if calls.enforces_schema(tool) else _ANY_OBJECT
            self._rules.json(f"arguments_{index}", schema, describe_parameters(tool), tool.strict)
        if syntax.name_end:
            id_ = f"({self._rules.marker(syntax.id_start)} /{CALL_ID}/)?" if syntax.id_start else ""
            rest = f"{id_} {self._rules.marker(syntax.name_end)}"
            each = (f"{literal(t.name)} {rest} arguments_{i}" for i, t in enumerate(calls.tools))
            return self._rules.add("call", " | ".join(each))
        call = self._objects("call", calls, syntax, lead=literal(syntax.padding))
        if syntax.end:
            call += f" {literal(syntax.padding)} {self._rules.marker(syntax.end)}"
        return call

    def _block_end(self, syntax: TagSyntax) -> str:
        if self._rules.if_spelled(syntax.end):
            # One lexeme, as the next call's tag also starts with a newline.
            return literal("\n" + syntax.end)
        return rf'"\n" {self._rules.marker(syntax.end)}'

    def _objects(self, name: str, calls: Calls, syntax: JsonSyntax, lead: str) -> str:
        alternatives = []
        for index, tool in enumerate(calls.tools):
            head = f"{lead} {literal(syntax.head(tool.name))}"
            head = self._rules.add(f"{name.upper()}_{index}", head)
            alternatives.append(f'{head} arguments_{index} "}}"')
        return self._rules.add(name, " | ".join(alternatives))

    def _opening_of_thought(self, allows_gap: bool) -> str:
        """GLM writes a newline first, which would otherwise begin its answer."""
        marker = self._rules.marker(THINK_START)
        if not allows_gap:
            return marker
        if self._rules.if_spelled(THINK_START):
            return self._rules.add("THINK", f"{_GAP} {marker}")
        return f"{_GAP} {marker}"

    def _think_start(self) -> list[str]:
        return self._rules.if_spelled(THINK_START) if self._shape.reasoning == "possible" else []


def _more(calls: Calls, call: str) -> str:
    return f"({literal(calls.syntax.separator)} {call})*" if calls.parallel else ""


def _brackets(syntax: JsonSyntax) -> tuple[str, str]:
    return ('"["', '"]"') if syntax.is_list else ("", "")


def _not_starting(lexeme: str, starts: Sequence[str], after: str = "") -> str:
    return f"{lexeme} & ~({after} ({' | '.join(starts)}) {ANY_TEXT})" if starts else lexeme


def _regex(pattern: str) -> str:
    _check_size(len(pattern), "the regex")
    _check_unicode(pattern, "the regex")
    # The conversion would drop it.
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise InvalidRequestError("the regex ends with a lone backslash")
    # \d and \w are ASCII, as in a schema's patterns.
    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else literal("")


def _choices(choices: Sequence[str]) -> str:
    if not choices:
        raise InvalidRequestError("the list of choices is empty")
    _check_size(len(choices), "the list of choices", "entries")
    _check_size(sum(map(len, choices)), "the list of choices")
    _check_unicode("".join(choices), "a choice")
    return " | ".join(map(literal, dict.fromkeys(choices)))


def _check_size(size: int, what: str, unit: str = "characters") -> None:
    if size > MAX_GRAMMAR_CHARACTERS:
        raise InvalidRequestError(
            f"{what} has {size} {unit}, and the limit is {MAX_GRAMMAR_CHARACTERS}"
        )


def _check_unicode(text: str, what: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidRequestError(f"{what} has a lone surrogate") from None
