"""The rules of a Lark grammar, as they are gathered."""

import json
import re
from collections.abc import Mapping

from truedraft_cluster.frontdoor.grammars.forcing import schema_forces_much
from truedraft_cluster.frontdoor.grammars.schema import prepare_schema

ANY_TEXT = "/(?s:.*)/"
NO_TEXT = '"a" & "b"'
# llguidance tokenizes forced text. If that gives a special token, it forces and then refuses it.
_LIKE_A_SPECIAL_TOKEN = re.compile(r"<[^\s<>]{1,64}>|\[/?[A-Z_]{3,64}\]")


class Rules:
    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self.may_force = True
        self.size = 0
        self._marker_ids = marker_ids
        self._lines: list[str] = []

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

    def json(self, name: str, schema: object, what: str) -> str:
        prepared = prepare_schema(schema, what)
        self.may_force = self.may_force and not schema_forces_much(prepared)
        return self.add(name, f"%json {json.dumps(prepared)}", what)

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
