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
from truedraft_cluster.structured.literal_grammar import literal_call_rules
from truedraft_cluster.structured.message_grammar import MessageRules, message_rules
from truedraft_cluster.structured.reply_parser import ReplyShape
from truedraft_cluster.structured.syntax import (
    CALL_ID,
    THINK,
    JsonSyntax,
    LiteralSyntax,
    Messages,
    Section,
    Syntax,
    TagSyntax,
)
from truedraft_cluster.structured.tag_grammar import (
    ANY_OBJECT,
    ANY_TEXT,
    NO_TEXT,
    Rules,
    function_rules,
    literal,
)
from truedraft_cluster.structured.tools import Calls, arguments_schema, describe_parameters
from truedraft_workers.utils.llguidance import starting_after

_WHITESPACE = r"/[ \t\r\n]*/"
_GAP = rf"/[ \n]{{0,{len(THINK.gap)}}}/"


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
    # The client may have begun the JSON. Any other text of its own only leads up to the answer.
    is_json = isinstance(constraint, JsonSchema | JsonObject)
    begun = shape.answer_so_far if is_json and shape.answer_so_far[:1] in ("{", "[") else ""
    # Forcing allows only the usual tokens for a text, which the client may have cut anywhere.
    rules.may_force = not (shape.has_special_tags or begun)
    with blaming("tools" if shape.calls else "constraint"):
        lark = _Builder(shape, rules).build(constraint, end_ids)
    return Grammar(starting_after(begun, lark) if begun else lark, rules.warnings)


class _Builder:
    def __init__(self, shape: ReplyShape, rules: Rules) -> None:
        self._shape = shape
        self._rules = rules
        self._section = shape.style if isinstance(shape.style, Section) else THINK

    def build(self, constraint: Constraint | None, end_ids: Collection[int]) -> str:
        if self._shape.style.needs_tokens:
            self._rules.need_tokens(self._shape.reasoning_markers)
        if (calls := self._shape.calls) and calls.follow_prompt:
            self._rules.need_tokens(calls.syntax.markers)
        start = self._reply(constraint)
        if end_ids:
            # The reply must be able to end as it would without a grammar.
            start = f"({start}) <[{','.join(map(str, sorted(end_ids)))}]>?"
        return self._rules.grammar(start)

    def _reply(self, constraint: Constraint | None) -> str:
        calls, section, style = self._shape.calls, self._section, self._shape.style
        gap = _GAP if section.gap else ""
        if isinstance(constraint, Regex | OneOf):
            # These may start with whitespace, which only a fixed gap keeps apart.
            gap = literal(section.gap)
        first = later = ""
        if constraint is not None:
            with blaming("constraint"):
                first, later = self._answer(constraint)
        messages = None
        if isinstance(style, Messages) and self._shape.reasoning == "messages":
            messages = message_rules(self._rules, style)
        if messages and calls and messages.addresses(calls.syntax):
            return self._addressed(messages, calls, first)
        if calls and calls.required:
            rule = self._calls(calls, may_be_bare=True)
            if constraint is not None:
                # A branch that no text can enter gets a bad constraint compiled, and so refused.
                rule = f"({rule} | {self._rules.add('NOTHING', NO_TEXT)} {first})"
            first = later = rule
        elif calls and constraint is not None:
            rule = self._calls(calls, may_be_bare=calls.follow_prompt)
            first, later = f"({first} | {rule})", f"({later} | {rule})"
        elif calls:
            first = later = self._text_and_calls(calls)
            gap = ""

        if messages and not self._shape.continues:
            return messages.after_reasoning(messages.answer(first))
        if messages or self._shape.reasoning == "none":
            return first
        start = f"{self._rules.text_until('thought', ANY_TEXT, section.end)} {gap} {later}"
        if self._shape.reasoning == "open":
            return start
        return f"{self._opening_of_thought()} {start} | {first}"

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
                rule = self._rules.json("answer", ANY_OBJECT, "JSON mode")
                return rule, rule
            case Regex(pattern):
                answer = self._rules.add("ANSWER", _regex(pattern), "the regex")
                self._rules.may_force &= not regex_forces_much(pattern)
            case OneOf(choices):
                answer = self._rules.add("ANSWER", _choices(choices), "the choices")
                self._rules.may_force &= max(map(len, choices)) <= MAX_FORCED_CHARACTERS
        calls = self._shape.calls
        call_starts = self._rules.if_spelled(calls.syntax.start) if calls else []
        if calls and calls.follow_prompt:
            call_starts = [f"{_WHITESPACE} {head}" for head in _named_heads(calls)]
        thought = [f"{_WHITESPACE} {start}" for start in self._think_start()]
        return (
            self._rules.add("FIRST", _not_starting(answer, call_starts + thought)),
            self._rules.add("LATER", _not_starting(answer, call_starts)),
        )

    def _addressed(self, messages: MessageRules, calls: Calls, answer: str) -> str:
        syntax = calls.syntax
        if isinstance(syntax, TagSyntax):
            start, end = self._rules.marker(syntax.start), self._block_end(syntax)
            bodies = [
                f"{start} {each} {end}" for each in function_rules(self._rules, calls, syntax)
            ]
        else:
            bodies = self._json_arguments(calls)
        rule = messages.calls(calls, bodies)
        if self._shape.continues:
            return answer if answer and not calls.required else messages.rest_and_calls(calls, rule)
        if answer:
            lead = self._rules.add("NOTHING", NO_TEXT) if calls.required else ""
            rule = f"({rule} | {lead} {messages.answer(answer)})"
        elif not calls.required:
            rule = messages.text_and_calls(calls, rule)
        return messages.after_reasoning(rule)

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
        shared = syntax.is_list or (isinstance(syntax, TagSyntax) and syntax.shares_markers)
        more = "" if shared else _more(calls, f"{start} {call}")
        return self._rules.add("calls", f"{'' if calls.follow_prompt else start} {call} {more}")

    def _text_and_calls(self, calls: Calls) -> str:
        syntax = calls.syntax
        call = self._call(calls)
        more = _more(calls, f"{self._rules.marker(syntax.start)} {call}")
        if isinstance(syntax, JsonSyntax) and syntax.is_run:
            return self._text_or_run(calls, syntax, call)
        if isinstance(syntax, JsonSyntax) and syntax.is_taught:
            heads = [literal(syntax.name_head(tool.name)) for tool in calls.tools]
            text, preface = self._text(syntax, heads)
            # No text follows, since a model that was not trained to stop would make up the results.
            bare = self._objects("bare", calls, syntax, lead=_GAP)
            return self._rules.add("reply", f"{text} | {preface} {call} {more} | {bare}")
        if calls.follow_prompt:
            text, preface = self._text(syntax, _named_heads(calls))
            bare = self._named("bare", calls, lead=_GAP)
            return self._rules.add("reply", f"{text} | ({preface} {call} | {bare}) {more}")
        text, preface = self._text(syntax, [])
        marked = f"{preface} {call}"
        if not syntax.end:
            marked += f" {more}"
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

    def _text(self, syntax: Syntax, not_text: list[str]) -> tuple[str, str]:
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
        if isinstance(syntax, LiteralSyntax):
            call = self._rules.add(
                "call", " | ".join(literal_call_rules(self._rules, calls, syntax))
            )
            if syntax.is_list:
                call = f'"[" {call} {_more(calls, call)} "]"'
            return f"{call} {self._rules.marker(syntax.end)}"
        self._json_arguments(calls)
        if syntax.follows_prompt:
            return self._named("call", calls, lead="")
        if syntax.name_end:
            id_ = f"({self._rules.marker(syntax.id_start)} /{CALL_ID}/)?" if syntax.id_start else ""
            rest = f"{id_} {self._rules.marker(syntax.name_end)}"
            each = (f"{literal(t.name)} {rest} arguments_{i}" for i, t in enumerate(calls.tools))
            return self._rules.add("call", " | ".join(each))
        call = self._objects("call", calls, syntax, lead=literal(syntax.padding))
        if syntax.end:
            call += f" {literal(syntax.padding)} {self._rules.marker(syntax.end)}"
        return call

    def _json_arguments(self, calls: Calls) -> list[str]:
        return [
            self._rules.json(
                f"arguments_{index}",
                arguments_schema(tool) if calls.enforces_schema(tool) else ANY_OBJECT,
                describe_parameters(tool),
                tool.strict,
            )
            for index, tool in enumerate(calls.tools)
        ]

    def _named(self, name: str, calls: Calls, lead: str) -> str:
        """Calls that have their name on a line of its own."""
        alternatives = []
        for index, tool in enumerate(calls.tools):
            head = self._rules.add(f"{name.upper()}_{index}", rf'{lead} {literal(tool.name)} "\n"')
            alternatives.append(f"{head} arguments_{index}")
        return self._rules.add(name, " | ".join(alternatives))

    def _block_end(self, syntax: TagSyntax) -> str:
        if not syntax.end:
            return ""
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

    def _opening_of_thought(self) -> str:
        """GLM writes a newline first, which would otherwise begin its answer."""
        opening = f"{_GAP} {self._rules.marker(self._section.start)}"
        return self._rules.add("THINK", opening) if self._think_start() else opening

    def _think_start(self) -> list[str]:
        is_possible = self._shape.reasoning == "possible"
        return self._rules.if_spelled(self._section.start) if is_possible else []


def _named_heads(calls: Calls) -> list[str]:
    """All that `NamedCallParser` takes for the start of a call without a marker."""
    return [rf'{literal(tool.name)} " "? "\n" {_WHITESPACE} "{{"' for tool in calls.tools]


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
