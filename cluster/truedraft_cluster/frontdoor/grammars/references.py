"""Cuts one property's schema out of a tool's, with copies of all that it refers to."""

import reprlib
from urllib.parse import unquote

from truedraft_cluster.frontdoor.errors import InvalidRequestError
from truedraft_cluster.frontdoor.formats.parameters import Schema
from truedraft_cluster.frontdoor.grammars.schema import SCHEMA_MAPS, SCHEMAS

_PLACES = ("$id", "$anchor", "$defs", "definitions")


def standing_alone(schema: object, root: Schema, what: str) -> Schema:
    cutter = _Cutter(root, what)
    own = cutter.copy(schema)
    definitions: dict[str, object] = {}
    while len(definitions) < len(cutter.targets):
        definitions[str(len(definitions))] = cutter.copy(cutter.targets[len(definitions)])
    return {"allOf": [own], "$defs": definitions}


class _Cutter:
    def __init__(self, root: Schema, what: str) -> None:
        self.targets: list[object] = []
        self._root = root
        self._what = what
        self._places: dict[int, int] = {}

    def copy(self, schema: object, in_scope: bool = True) -> object:
        if isinstance(schema, list):
            return [self.copy(item, in_scope) for item in schema]
        if not isinstance(schema, dict):
            return schema
        # Below another `$id`, a reference means something else.
        in_scope &= schema is self._root or "$id" not in schema
        copied = {keyword: value for keyword, value in schema.items() if keyword not in _PLACES}
        for keyword, value in copied.items():
            if keyword in SCHEMA_MAPS and isinstance(value, dict):
                copied[keyword] = {name: self.copy(item, in_scope) for name, item in value.items()}
            elif keyword in SCHEMAS:
                copied[keyword] = self.copy(value, in_scope)
            elif keyword == "$ref":
                copied[keyword] = self._moved(value, in_scope)
        return copied

    def _moved(self, reference: object, in_scope: bool) -> str:
        start, *path = unquote(str(reference)).split("/")
        node: object = self._root if in_scope and start == "#" else None
        for step in path:
            if isinstance(node, list):
                node = {str(index): item for index, item in enumerate(node)}
            name = step.replace("~1", "/").replace("~0", "~")
            node = node.get(name) if isinstance(node, dict) else None
        if node is None:
            raise InvalidRequestError(
                f"{self._what} has the $ref {reprlib.repr(reference)}, and this model's tool "
                "format follows only a path to a part of the schema, such as #/$defs/name"
            )
        if id(node) not in self._places:
            self._places[id(node)] = len(self.targets)
            self.targets.append(node)
        return f"#/$defs/{self._places[id(node)]}"
