"""Reads a client's JSON schema: checks its keywords, follows references and opens up unions.

What comes of a schema is a list of branches. A value fits it if it fits all the rules of any one.
"""

import reprlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from truedraft_cluster.protocol.errors import InvalidRequestError

Node = dict[str, Any] | bool

KINDS = ("null", "boolean", "integer", "number", "string", "array", "object")
_KIND_OF = dict(zip((type(None), bool, int, float, str, list, dict), KINDS, strict=True))
_DEEPEST = 100
_BASE = "https://schema.invalid/"


def kind_of(value: object) -> str:
    return _KIND_OF[type(value)]


def _is(*types: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in types


def _list_of(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(check, value))


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and value >= 0 and value % 1 == 0


_is_node = _is(dict, bool)
_CHECKS: dict[str, Callable[[Any], bool]] = {
    "type": lambda value: value in KINDS or _list_of(KINDS.__contains__)(value),
    "const": lambda _: True,
    "enum": _is(list),
    "required": _list_of(_is(str)),
    "items": lambda value: _is_node(value) or _list_of(_is_node)(value),
    "multipleOf": lambda value: type(value) in (int, float) and value > 0,
    **dict.fromkeys(("$ref", "pattern", "format"), _is(str)),
    **dict.fromkeys(("nullable", "uniqueItems"), _is(bool)),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), _list_of(_is_node)),
    **dict.fromkeys(("minimum", "maximum"), _is(int, float)),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), _is(int, float, bool)),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), _is(dict)),
    **dict.fromkeys(("$dynamicRef", "$recursiveRef"), _is(str)),
    **dict.fromkeys(
        ("properties", "patternProperties"),
        lambda value: isinstance(value, dict) and all(map(_is_node, value.values())),
    ),
    **dict.fromkeys(
        ("additionalProperties", "unevaluatedProperties", "propertyNames", "not", "if", "then"),
        _is_node,
    ),
    **dict.fromkeys(("else", "additionalItems", "unevaluatedItems", "contains"), _is_node),
    **{
        end + name: _is_count
        for end in ("min", "max")
        for name in ("Length", "Items", "Properties", "Contains")
    },
}
_ANNOTATIONS = {
    *("$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$vocabulary"),
    *("$defs", "definitions", "$comment", "title", "description", "default", "examples", "example"),
    *("deprecated", "readOnly", "writeOnly", "contentEncoding", "contentMediaType"),
    *("contentSchema", "discriminator", "externalDocs", "xml", "markdownDescription", "enumNames"),
}
_APPLIED_HERE = {
    *("$ref", "allOf", "anyOf", "oneOf", "not", "enum", "const", "nullable"),
    "unevaluatedProperties",
}


class Rule(dict[str, Any]):
    """The keywords of one node that are about the value itself, in the forms of draft 2020-12.

    `inexact` names a keyword of the node that the rule does not live up to.
    """

    def __init__(self, keywords: dict[str, Any], node: Node) -> None:
        super().__init__(keywords)
        self.node = node


@dataclass(frozen=True, slots=True)
class Exclusion:
    """Says that the value must not fit the node's `not`, or any of its `oneOf` but the chosen."""

    node: dict[str, Any]
    chosen: int | None = None


@dataclass(frozen=True, slots=True)
class Branch:
    rules: tuple[Rule, ...] = ()
    exclusions: tuple[Exclusion, ...] = ()


@dataclass(frozen=True, slots=True)
class Finding:
    """Something in a schema that is invalid or cannot be enforced."""

    text: str
    """It follows the schema's name in a sentence."""
    is_malformed: bool = False
    is_annotation: bool = False
    """JSON Schema asks nothing of a value for it, although its author may."""


class Document:
    """A schema with its references. `steps` is the work that reading it may still take."""

    def __init__(self, root: Node, what: str, steps: int) -> None:
        self.steps = steps
        self.findings: dict[Finding, None] = {}
        self._what = what
        self._places: dict[int, tuple[object, str, str]] = {}
        """Each container's parent, its key there and its base URI."""
        self._named: dict[str, object] = {_BASE: root}
        # Each holds its node, so that no other can get the same id.
        self._branches: dict[int, tuple[Node, list[Branch]]] = {}
        self._demands: dict[str, Rule] = {}
        self._depth = 0
        self._index(root, None, "#", _BASE)

    def spend(self, steps: float) -> None:
        if steps > self.steps:
            raise InvalidRequestError(
                f"{self._what} is too complex: its unions, references and patterns multiply"
            )
        self.steps -= int(steps)

    def note(self, what: str, node: Node, **flags: bool) -> None:
        steps, place = [], self._places.get(id(node))
        while place:
            steps.append(place[1][:64].replace("~", "~0").replace("/", "~1"))
            place = self._places.get(id(place[0]))
        path = "/".join(reversed(steps)).encode(errors="replace").decode() or "#"
        path = path if len(path) <= 256 else f"#/...{path[-250:]}"
        self.findings[Finding(f"has {what}, at {path}", **flags)] = None

    def cannot_enforce(self, keyword: str, node: Node) -> None:
        self.note(f"the keyword {keyword!r}, which cannot be enforced", node)

    def branches(self, nodes: Iterable[Node]) -> list[Branch]:
        """The branches of a value that must fit all the nodes."""
        return self._product([self._of(node) for node in nodes])

    def choices(self, node: dict[str, Any]) -> list[Branch]:
        """The branches of the node's `oneOf` alone."""
        return [
            Branch(b.rules + self._tag(b, node), (*b.exclusions, Exclusion(node, index)))
            for index, each in enumerate(node["oneOf"])
            for b in self.branches([each])
        ]

    def _product(self, factors: list[list[Branch]]) -> list[Branch]:
        product = [Branch()]
        for factor in factors:
            size = max((len(b.rules) + len(b.exclusions) for b in product + factor), default=0)
            self.spend(len(product) * len(factor) * (1 + size // 8))
            product = [
                Branch(ours.rules + theirs.rules, ours.exclusions + theirs.exclusions)
                for ours in product
                for theirs in factor
            ]
        return product

    def _of(self, node: Node) -> list[Branch]:
        if isinstance(node, bool):
            return [Branch()] if node else []
        if id(node) not in self._branches:
            # A reference that comes back here without entering the value allows nothing.
            self._branches[id(node)] = node, []
            self._depth += 1
            self.spend(1 if self._depth < _DEEPEST else self.steps + 1)
            self._branches[id(node)] = node, self._open(node)
            self._depth -= 1
        return self._branches[id(node)][1]

    def _open(self, node: dict[str, Any]) -> list[Branch]:
        keywords = self._checked(node)
        factors = [
            factor for name, value in keywords.items() for factor in self._apply(name, value, node)
        ]
        if rule := _rule(keywords, node):
            # Properties come in the order in which they are written.
            names = [name for name in keywords if name in ("properties", "allOf", "$ref")]
            factors.insert(0 if names[:1] == ["properties"] else len(factors), [Branch((rule,))])
        branches = self._product(factors)
        if "allOf" in keywords and all(map(_shuts_out_required, branches)):
            # zod writes an intersection so. To the letter nothing fits it, and a merge is meant.
            branches = [Branch(tuple(map(_opened, b.rules)), b.exclusions) for b in branches]
        if "unevaluatedProperties" in keywords:
            branches = [self._with_unevaluated(branch, node) for branch in branches]
        if keywords.get("nullable"):
            branches.append(Branch((Rule({"type": ["null"]}, node),)))
        return branches

    def _checked(self, node: dict[str, Any]) -> dict[str, Any]:
        keywords = {}
        for name, value in node.items():
            if name not in _CHECKS:
                if name not in _ANNOTATIONS and not name.startswith("x-"):
                    self.note(f"the unknown keyword {reprlib.repr(name)}", node, is_annotation=True)
            elif _CHECKS[name](value):
                keywords[name] = value
            elif name == "required" and isinstance(value, bool):
                self.cannot_enforce(name, node)  # Draft 3 put it in the property.
            elif value is not None:  # Clients in typed languages write null for what is not set.
                self.note(f"an invalid {name}, {reprlib.repr(value)}", node, is_malformed=True)
        return keywords

    def _apply(self, name: str, value: Any, node: dict[str, Any]) -> Iterator[list[Branch]]:
        if name == "$ref":
            yield self._follow(value, node)
        elif name == "allOf":
            yield from map(self._of, value)
        elif name == "anyOf":
            yield [branch for each in value for branch in self.branches([each])]
        elif name == "oneOf":
            yield self.choices(node)
        elif name == "not":
            yield [Branch((), (Exclusion(node),))]
        elif name in ("enum", "const"):
            yield self._listed(name, value if name == "enum" else [value], node)

    def _listed(self, name: str, values: list[Any], node: Node) -> list[Branch]:
        if _has_long_integer(values):
            # llguidance would round it to a double.
            return [Branch((Rule({"type": [*map(kind_of, values)], "inexact": name}, node),))]
        scalars = [value for value in values if not isinstance(value, list | dict)]
        rules = [Rule({"enum": scalars}, node)] if scalars else []
        rules += [Rule(_only(value), True) for value in values if isinstance(value, list | dict)]
        return [Branch((rule,)) for rule in rules]

    def _tag(self, branch: Branch, node: dict[str, Any]) -> tuple[Rule, ...]:
        """A discriminator must be there, although pydantic leaves one with a default optional."""
        found = node.get("discriminator")
        name = found.get("propertyName") if isinstance(found, dict) else None
        if isinstance(name, str) and any(name in r.get("properties", ()) for r in branch.rules):
            return (self._demands.setdefault(name, Rule({"required": [name]}, node)),)
        return ()

    def _with_unevaluated(self, branch: Branch, node: dict[str, Any]) -> Branch:
        # The rules that stand for a constant have no node, and evaluate nothing.
        rules = [rule for rule in branch.rules if rule.node is not True]
        if any("additionalProperties" in rule for rule in rules):
            return branch
        rule = Rule({"additionalProperties": node["unevaluatedProperties"]}, node)
        for keyword in ("properties", "patternProperties"):
            rule[keyword] = {name: True for each in rules for name in each.get(keyword, ())}
            self.spend(len(rule[keyword]))
        rule["properties"] |= dict.fromkeys(self.names_under_conditions(branch.rules), True)
        return Branch((*branch.rules, rule), branch.exclusions)

    def names_under_conditions(self, rules: Iterable[Rule]) -> list[str]:
        """The conditions are not enforced, but what they ask for must stay possible."""
        names: list[str] = []
        waiting, seen = list(rules), set()
        while waiting:
            rule = waiting.pop(0)
            inner = [rule[keyword] for keyword in ("if", "then", "else") if keyword in rule]
            for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
                inner += rule.get(keyword, {}).values()
            for each in inner:
                if isinstance(each, list):
                    names += [name for name in each if isinstance(name, str)]
                elif isinstance(each, dict) and id(each) not in seen:
                    seen.add(id(each))
                    found = [rule for branch in self._of(each) for rule in branch.rules]
                    names += [
                        n for r in found for k in ("properties", "required") for n in r.get(k, ())
                    ]
                    waiting += found
                self.spend(1 + len(names) // 64)
        return names

    def _index(self, node: Any, parent: object, key: str, base: str) -> None:
        if isinstance(node, dict):
            if isinstance(name := node.get("$id"), str):
                self._named.setdefault(uri := _join(base, name).removesuffix("#"), node)
                base = uri.partition("#")[0]
            for keyword in ("$anchor", "$dynamicAnchor"):
                if isinstance(name := node.get(keyword), str):
                    self._named.setdefault(f"{base}#{name}", node)
        if isinstance(node, dict | list):
            self._places[id(node)] = parent, key, base
            for name, inner in node.items() if isinstance(node, dict) else enumerate(node):
                if isinstance(inner, dict | list):
                    self._index(inner, node, str(name), base)

    def _follow(self, reference: str, node: Node) -> list[Branch]:
        uri = _join(self._places[id(node)][2], reference)
        base, fragment = urldefrag(uri)
        start, *steps = unquote(fragment).split("/")
        found = self._named.get(uri if start else base)
        for step in steps:
            if isinstance(found, list) and step.isdecimal() and len(step) < 8:
                found = found[int(step)] if int(step) < len(found) else None
            else:
                name = step.replace("~1", "/").replace("~0", "~")
                found = found.get(name) if isinstance(found, dict) else None
        if isinstance(found, dict | bool):
            return self._of(found)
        if base in self._named:
            self.note(f"a $ref to nothing, {reprlib.repr(reference)}", node, is_malformed=True)
        # Nothing is fetched.
        return [Branch((Rule({"inexact": "$ref"}, node),))]


def _join(base: str, reference: str) -> str:
    if reference.startswith("#"):
        return base + reference
    try:
        return urljoin(base, reference)[:1024]
    except ValueError:
        return "invalid:"


def _rule(keywords: dict[str, Any], node: Node) -> Rule:
    rule = Rule({k: v for k, v in keywords.items() if k not in _APPLIED_HERE}, node)
    if isinstance(rule.get("type"), str):
        rule["type"] = [rule["type"]]
    if "if" not in rule or not ("then" in rule or "else" in rule):
        for keyword in ("if", "then", "else"):
            rule.pop(keyword, None)
    rest = rule.pop("additionalItems", True)
    if isinstance(rule.get("items"), list):
        rule["prefixItems"], rule["items"] = rule["items"], rest
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(rule.get(exclusive), bool) and rule.pop(exclusive) and bound in rule:
            rule[exclusive] = rule.pop(bound)
    return rule


def _shuts_out_required(branch: Branch) -> bool:
    required = {name for rule in branch.rules for name in rule.get("required", ())}
    return any(
        not required <= rule["properties"].keys() for rule in branch.rules if _is_closed(rule)
    )


def _is_closed(rule: Rule) -> bool:
    lists = "properties" in rule and "patternProperties" not in rule
    return lists and rule.get("type") == ["object"] and rule.get("additionalProperties") is False


def _opened(rule: Rule) -> Rule:
    if not _is_closed(rule):
        return rule
    opened = Rule(rule | {"inexact": "additionalProperties"}, rule.node)
    del opened["additionalProperties"]
    return opened


def _only(value: list[Any] | dict[str, Any]) -> dict[str, Any]:
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": ["array"], "prefixItems": items, "items": False, "minItems": len(items)}
    return {
        "type": ["object"],
        "properties": {name: {"const": item} for name, item in value.items()},
        "required": list(value),
        "additionalProperties": False,
    }


def _has_long_integer(value: object) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_long_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) >= 2**53
