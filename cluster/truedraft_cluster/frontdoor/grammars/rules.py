"""The rules of a Lark grammar, as they are gathered."""

import json
import re
from collections.abc import Iterable, Mapping

from truedraft_cluster.frontdoor.errors import InvalidRequestError
from truedraft_cluster.frontdoor.grammars.costs import check_open_choices, schema_forces_much
from truedraft_cluster.frontdoor.grammars.document import Finding
from truedraft_cluster.frontdoor.grammars.forms import Schema, for_llguidance

ANY_TEXT = "/(?s:.*)/"
NO_TEXT = '"a" & "b"'
MAX_WARNINGS = 16
# llguidance tokenizes forced text. If that gives a special token, it forces and then refuses it.
_LIKE_A_SPECIAL_TOKEN = re.compile(r"<[^\s<>]{1,64}>|\[/?[A-Z_]{3,64}\]")


class Rules:
    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self.may_force = True
        self.size = 0
        self._marker_ids = marker_ids
        self._lines: list[str] = []
        self._warnings: dict[str, None] = {}

    @property
    def warnings(self) -> tuple[str, ...]:
        shown = tuple(self._warnings)[:MAX_WARNINGS]
        more = len(self._warnings) - len(shown)
        return (*shown, f"{more} more keywords are not enforced") if more else shown

    def grammar(self, start: str) -> str:
        options = json.dumps({"no_forcing": not self.may_force})
        return "\n".join((f"%llguidance {options}", f"start: {start}", *self._lines, ""))

    def add(self, name: str, body: str, what: str | None = None) -> str:
        """`what` says which part of the request the rule is, for error messages."""
        if what:
            self._lines.append(f"// {what}")
            self.may_force &= not _LIKE_A_SPECIAL_TOKEN.search(body)
        self._lines.append(f"{name}: {body}")
        self.size += len(body)
        return name

    def json(self, name: str, schema: Schema, what: str, strict: bool = False) -> str:
        self.admit(schema, what, strict)
        return self.add(name, f"%json {for_llguidance(schema, schema.values[schema.root])}", what)

    def admit(self, schema: Schema, what: str, strict: bool) -> None:
        self.report(schema.findings, what, strict)
        if not schema.values[schema.root]:
            raise InvalidRequestError(f"{what} cannot be used: no text fits it")
        check_open_choices(schema, what)
        self.may_force = self.may_force and not schema_forces_much(schema)

    def report(self, findings: Iterable[Finding], what: str, strict: bool) -> None:
        for finding in findings:
            text = f"{what} {finding.text}"
            if finding.is_malformed:
                raise InvalidRequestError(text)
            if strict and not finding.is_annotation:
                raise InvalidRequestError(f"{text}: remove it, or set strict to false")
            self._warnings[text] = None

    def text_until(self, name: str, text: str, marker: str) -> str:
        if marker in self._marker_ids:
            return self.add(name, f"{text} {self.marker(marker)}")
        self.add(f"{name}[lazy]", self.add(name.upper(), f"{text} {literal(marker)}"))
        return name

    def marker(self, marker: str) -> str:
        """To llguidance an added token in angle brackets is special, and matches no text."""
        token_id = self._marker_ids.get(marker)
        return literal(marker) if token_id is None else f"<[{token_id}]>"

    def if_spelled(self, marker: str) -> list[str]:
        return [] if marker in self._marker_ids else [literal(marker)]


def literal(text: str) -> str:
    return json.dumps(text)
