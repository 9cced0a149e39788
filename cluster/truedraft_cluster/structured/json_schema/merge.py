"""Merges the rules of a client's JSON schema into forms that llguidance can enforce.

A keyword that it cannot enforce is left out and noted, which only ever allows more. An object that
declares properties is closed unless it asks for more: a model would invent them without end.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from truedraft_cluster.structured.json_schema import scalars
from truedraft_cluster.structured.json_schema.document import (
    KINDS,
    Branch,
    Document,
    Exclusion,
    Node,
    Rule,
    kind_of,
)
from truedraft_cluster.structured.json_schema.forms import ANY, COUNTED, NOTHING, Form, Schema
from truedraft_cluster.structured.json_schema.patterns import start_apart
from truedraft_cluster.structured.json_schema.scalars import Strings

Rules = Sequence[Rule]

_FEW: dict[str, list[list[object]]] = {"null": [[None]], "boolean": [[True, False]]}
_MOST_COUNTED = 2**31
_MOST_SPLITS = 64
_DEEPEST_COMPARISON = 3
_STEPS = 4096


def read_schema(root: Node, what: str, characters: int, of_arguments: bool = False) -> Schema:
    """The work is bounded by the schema's size. Raises `InvalidRequestError` only past that."""
    document = Document(root, what, _STEPS + characters)
    # A tool that declares no arguments takes none: it is not a dictionary.
    arguments = {"type": "object", "properties": {}}
    return _Merger(document).read([root, arguments] if of_arguments else [root])


class _Merger:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._spare_steps = document.steps // 2
        self._waiting: list[list[Branch]] = [[Branch()], []]
        self._indices: dict[object, int] = {((),): ANY, (): NOTHING}
        self._merged: dict[object, list[Form]] = {}
        self._tagged: dict[object, bool] = {}
        self._strings = Strings(document)

    def read(self, nodes: list[Node]) -> Schema:
        root = self._value(nodes)
        values = [[form for b in branches for form in self._forms(b)] for branches in self._waiting]
        for form in {form for forms in values for form in forms}:
            # The grammar spells out each form, however much they share here.
            texts = (*form.properties, *form.by_pattern, *form.patterns, *map(str, form.enum or ()))
            self._document.spend(sum(map(len, texts)) // 16)
        return Schema(self._finite(values), root, tuple(self._document.findings))

    def _value(self, nodes: Iterable[Node]) -> int:
        branches = self._document.branches(nodes)
        key = tuple(tuple(map(id, (*b.rules, *b.exclusions))) for b in branches)
        if key not in self._indices:
            self._indices[key] = len(self._waiting)
            self._waiting.append(branches)
        return self._indices[key]

    def _finite(self, values: list[list[Form]]) -> list[list[Form]]:
        """Leaves out the forms that can never end, such as an object that requires itself."""
        ending: set[int] = set()

        def ends(form: Form) -> bool:
            self._document.spend(len(form.required) // 16 + len(form.prefix) // 16)
            needed = [*form.prefix[: form.least], *map(form.properties.__getitem__, form.required)]
            if form.is_container and form.least > len(needed) and ending.isdisjoint(form.unlisted):
                return False
            return ending.issuperset(needed)

        left, count = list(reversed(range(len(values)))), -1
        while count < len(ending):
            count = len(ending)
            self._document.spend(len(left) // 4)
            for index in left:
                if any(map(ends, values[index])):
                    ending.add(index)
            left = [index for index in left if index not in ending]
        return [[form for form in forms if ends(form)] for forms in values]

    def _forms(self, branch: Branch) -> Iterator[Form]:
        key = tuple(map(id, branch.rules))
        if key not in self._merged:
            kinds = _kinds(branch.rules)
            self._merged[key] = [f for kind in kinds for f in self._merge(branch.rules, kind)]
        for form in self._merged[key]:
            forms = [form]
            for exclusion in branch.exclusions:
                forms = self._exclude(forms, form.kind, branch.rules, exclusion)
            yield from forms

    def _merge(self, rules: Rules, kind: str) -> list[Form]:
        least, most = _counts(rules, kind)
        enum = self._enum(rules, kind)
        if enum == [] or _contradicts(rules, kind):
            return []
        self._note_unenforced(rules, kind, most)
        if enum is not None:
            if kind == "string":
                self._strings.parts(rules)
            return [Form(kind, enum)]
        if kind == "string":
            return self._strings.usable(self._strings.merge(rules, least, most, False), rules)
        if kind == "array":
            return [self._array(rules, least, most)]
        if kind == "object":
            return self._counted(self._object(rules), rules, least, most)
        keywords, dropped = scalars.merge_numbers(rules)
        self._drop(rules, *dropped)
        return [Form(kind, keywords=keywords)]

    def _note_unenforced(self, rules: Rules, kind: str, most: int | None) -> None:
        for rule in rules:
            if kind == "array":
                if rule.get("uniqueItems") and most not in (0, 1):
                    self._drop([rule], "uniqueItems")
                if rule.get("unevaluatedItems") not in (True, {}) and "items" not in rule:
                    self._drop([rule], "unevaluatedItems")
                self._drop([rule], "contains")
            elif kind == "object":
                self._drop([rule], "dependencies", "dependentRequired", "dependentSchemas")
            if "inexact" in rule:
                self._document.cannot_enforce(rule["inexact"], rule.node)
            self._drop([rule], "if", "$dynamicRef", "$recursiveRef")

    def _drop(self, rules: Rules, *keywords: str) -> None:
        for rule in rules:
            for keyword in keywords:
                if keyword in rule:
                    self._document.cannot_enforce(keyword, rule.node)

    def _enum(self, rules: Rules, kind: str) -> list[Any] | None:
        """The values of that kind that fit, if they are listed."""
        lists = _all(rules, "enum") + _FEW.get(kind, [])
        if not lists:
            return None
        self._document.spend(sum(map(len, lists)) * len(rules) // 16)
        first, *others = (dict.fromkeys(v for v in each if _is_of(v, kind)) for each in lists)
        values = [value for value in first if all(value in other for other in others)]
        if kind == "string":
            least, most = _counts(rules, kind)
            values = [v for v in values if least <= len(v) <= (len(v) if most is None else most)]
            for pattern in _all(rules, "pattern"):
                values = [value for value in values if self._strings.matches(pattern, value)]
        elif kind in ("integer", "number"):
            fitting = (value for value in values if scalars.number_fits(value, rules))
            values = [int(value) if kind == "integer" else value for value in fitting]
        return values

    def _array(self, rules: Rules, least: int, most: int | None) -> Form:
        self._document.spend(len(rules) * sum(map(len, _all(rules, "prefixItems"))) // 4)
        prefix = tuple(
            self._value(
                rule["prefixItems"][index]
                if index < len(rule.get("prefixItems", ()))
                else rule.get("items", True)
                for rule in rules
            )
            for index in range(max(map(len, _all(rules, "prefixItems")), default=0))
        )
        rest = self._value(_all(rules, "items"))
        return Form("array", least=least, most=most, prefix=prefix, rest=rest)

    def _object(self, rules: Rules) -> Form:
        required = _names(rules, "required")
        names = _names(rules, "properties")
        names = [*dict.fromkeys(names + required + self._document.names_under_conditions(rules))]
        others = _all(rules, "additionalProperties")
        declares = any("properties" in rule or rule.get("patternProperties") for rule in rules)
        needs_more = _counts(rules, "object")[0] > len(names) and not _all(
            rules, "patternProperties"
        )
        rest = self._value(others) if others or needs_more or not declares else NOTHING
        by_pattern = self._by_pattern(rules)
        if rest == NOTHING:
            by_pattern = {key: index for key, index in by_pattern.items() if index != NOTHING}
        for key, index in by_pattern.items():
            # llguidance merges a pattern's schema into a listed name's, and fails on closed ones.
            kinds = {kind for branch in self._waiting[index] for kind in _kinds(branch.rules)}
            clashes = index != ANY and (len(others) > 1 or kinds & {"array", "object"})
            if clashes and any(self._strings.matches(key, name) for name in names):
                self._drop(rules, "patternProperties")
                by_pattern[key] = ANY
        if (rest != NOTHING or by_pattern) and (keys := self._keys(rules)) is not None:
            listed, pattern = keys
            if rest == NOTHING:
                listed = [n for n in listed if any(self._strings.matches(p, n) for p in by_pattern)]
            if pattern and (by_pattern or self._confuses(pattern, rules, rest)):
                self._drop(rules, "propertyNames")
            else:
                names, by_pattern, rest = (
                    names + listed,
                    {pattern: rest} if pattern else {},
                    NOTHING,
                )
        properties = {name: self._value(self._nodes_of(rules, name)) for name in names}
        return Form(
            "object",
            properties=properties,
            required=frozenset(required),
            by_pattern=by_pattern,
            rest=rest,
        )

    def _confuses(self, pattern: str, rules: Rules, rest: int) -> bool:
        """llguidance holds a listed property to the schema of a pattern that its name fits."""
        own = [rule.get("properties", ()) for rule in rules if "additionalProperties" in rule]
        return rest != ANY and any(
            self._strings.matches(pattern, name) for each in own for name in each
        )

    def _nodes_of(self, rules: Rules, name: str) -> list[Node]:
        """All that the property's value must fit."""
        nodes: list[Node] = []
        self._document.spend(len(rules) // 4)
        for rule in rules:
            patterns = [
                p for p in rule.get("patternProperties", ()) if self._strings.matches(p, name)
            ]
            nodes += [
                rule["patternProperties"][p] for p in patterns if self._strings.pattern(p).is_exact
            ]
            if name in rule.get("properties", ()):
                nodes.append(rule["properties"][name])
            elif not patterns and "additionalProperties" in rule:
                nodes.append(rule["additionalProperties"])
        if _all(rules, "propertyNames"):
            named = Rule({"enum": [name]}, True)
            if all(self._is_empty([*b.rules, named], "string") for b in self._key_branches(rules)):
                return [False]
        return nodes

    def _key_branches(self, rules: Rules) -> list[Branch]:
        branches = self._document.branches(_all(rules, "propertyNames"))
        if any(branch.exclusions for branch in branches):
            self._drop(rules, "propertyNames")
        return [branch for branch in branches if "string" in _kinds(branch.rules)]

    def _keys(self, rules: Rules) -> tuple[list[str], str] | None:
        """The names that `propertyNames` lists, and a pattern for its others. None for any."""
        listed, patterns = [], []
        for branch in self._key_branches(rules):
            least, most = _counts(branch.rules, "string")
            self._note_unenforced(branch.rules, "string", most)
            if (enum := self._enum(branch.rules, "string")) is not None:
                listed += enum
                continue
            parts = list(self._strings.merge(branch.rules, least, most, is_key=True).patterns)
            if least or most is not None:
                parts.append(f"^(?s:.{{{least},{'' if most is None else most}}})$")
            if not parts:
                return None
            if len(parts) > 1:
                self._drop(rules, "propertyNames")
            patterns.append(parts[0] or "^")
        return listed, "|".join(patterns)

    def _by_pattern(self, rules: Rules) -> dict[str, int]:
        sources = [*dict.fromkeys(_names(rules, "patternProperties"))]
        patterns = [self._strings.pattern(source) for source in sources]
        keys = [pattern.parts[0] or "^" for pattern in patterns]
        nodes = [
            [
                rule.get("patternProperties", {}).get(
                    source, rule.get("additionalProperties", True)
                )
                for rule in rules
            ]
            for source in sources
        ]
        self._document.spend(len(sources) * len(rules))
        if all(pattern.is_exact and len(pattern.parts) == 1 for pattern in patterns):
            if start_apart(keys):
                return dict(zip(keys, map(self._value, nodes), strict=True))
            if all(each == nodes[0] for each in nodes):
                return {"|".join(keys): self._value(nodes[0])}
        self._drop(rules, "patternProperties")
        return {"|".join(keys): ANY}

    def _counted(self, form: Form, rules: Rules, least: int, most: int | None) -> list[Form]:
        """llguidance counts properties only where none is optional, so each is decided in turn."""
        forms: list[Form] = []
        waiting = [form]
        while waiting and len(forms) + len(waiting) <= _MOST_SPLITS:
            part = waiting.pop()
            self._document.spend(len(part.properties) // 16)
            sure = len(part.required)
            optional = [
                n for n, v in part.properties.items() if n not in part.required and v != NOTHING
            ]
            possible = _MOST_COUNTED if part.unlisted else sure + len(optional)
            if sure >= least and (most is None or possible <= most):
                forms.append(part)
            elif possible < least or (most is not None and sure > most):
                continue
            elif not optional:
                if least > sure + 1:
                    # A grammar has no memory, so it would count a repeated name twice.
                    self._drop(rules, "minProperties")
                forms.append(replace(part, least=least, most=most))
            elif sure == most:
                waiting.append(_without(part, optional))
            else:
                with_first = replace(part, required=part.required | {optional[0]})
                waiting += [_without(part, optional[:1]), with_first]
        if waiting:
            self._drop(rules, "minProperties", "maxProperties")
        return [form] if waiting else forms

    def _exclude(self, forms: list[Form], kind: str, rules: Rules, by: Exclusion) -> list[Form]:
        node, keyword = by.node, "not" if by.chosen is None else "oneOf"
        if by.chosen is None:
            rivals = [node["not"]]
        elif self._is_tagged(node, kind):
            return forms
        else:
            rivals = node["oneOf"][: by.chosen] + node["oneOf"][by.chosen + 1 :]
        for rival in (branch for each in rivals for branch in self._document.branches([each])):
            # Comparing every pair may be too much, and is no reason to refuse the schema.
            if self._document.steps < self._spare_steps or len(forms) > _MOST_SPLITS:
                self._document.cannot_enforce(keyword, node)
                break
            rests = [self._minus(form, rules, rival) for form in forms]
            if None in rests:
                self._document.cannot_enforce(keyword, node)
            pairs = zip(forms, rests, strict=True)
            forms = [each for form, rest in pairs for each in ([form] if rest is None else rest)]
        return forms

    def _minus(self, form: Form, rules: Rules, rival: Branch) -> list[Form] | None:
        """What of the form does not fit the rival. None if forms cannot say that."""
        self._document.spend(1 + len(form.properties) // 16)
        needed = _names(rival.rules, "required")
        unlisted = ANY if form.unlisted else NOTHING
        is_object = form.kind == "object"
        if is_object and any(form.properties.get(name, unlisted) == NOTHING for name in needed):
            return [form]
        written = Rule({"required": sorted(form.required)}, True)
        if self._is_empty([*rules, written, *rival.rules], form.kind):
            return [form]
        keywords = {keyword for rule in rival.rules for keyword in rule}
        if rival.exclusions or keywords - {"type", "required", "enum"}:
            return None
        if form.enum is not None:
            theirs = set(self._enum([*rules, *rival.rules], form.kind) or ())
            left = [value for value in form.enum if value not in theirs]
            return [replace(form, enum=left)] if left else []
        if "enum" in keywords or (form.kind == "number" and "number" not in _kinds(rival.rules)):
            return None
        return [
            _without(form, [name]) for name in needed if is_object and name not in form.required
        ]

    def _is_empty(self, rules: Rules, kind: str, depth: int = 0) -> bool:
        """Whether it is certain that no value of the kind fits."""
        self._document.spend(1)
        kinds = _kinds(rules)
        if kind in ("integer", "number") and kind not in kinds:
            kind = "integer" if {"integer", "number"} & {*kinds} else ""
        elif kind not in kinds:
            return True
        if not kind or self._enum(rules, kind) == [] or _contradicts(rules, kind):
            return True
        if kind == "string":
            patterns = [self._strings.pattern(source).parts[0] for source in _all(rules, "pattern")]
            return len(patterns) == 2 and start_apart(patterns)
        if kind != "object" or depth == _DEEPEST_COMPARISON:
            return False
        return any(
            all(
                self._is_empty(branch.rules, inner, depth + 1)
                for branch in self._document.branches(self._nodes_of(rules, name))
                for inner in _kinds(branch.rules)
            )
            for name in dict.fromkeys(_names(rules, "required"))
            if self._document.steps >= self._spare_steps
        )

    def _is_tagged(self, node: dict[str, Any], kind: str) -> bool:
        """Whether constants tell a `oneOf`'s choices apart. This takes only linear time."""
        kind = "number" if kind == "integer" else kind
        if (id(node), kind) not in self._tagged:
            choices = [
                (branch.exclusions[-1].chosen, branch.rules)
                for branch in self._document.choices(node)
                if kind in [each.replace("integer", "number") for each in _kinds(branch.rules)]
            ]
            self._tagged[id(node), kind] = self._apart(choices, kind)
        return self._tagged[id(node), kind]

    def _apart(self, choices: Sequence[tuple[int | None, Rules]], kind: str) -> bool:
        def apart(found: Iterable[tuple[int | None, Rules]]) -> bool:
            owners: dict[object, int | None] = {}
            for index, rules in found:
                lists = _all(rules, "enum")
                if not lists or any(owners.setdefault(value, index) != index for value in lists[0]):
                    return False
                self._document.spend(len(lists[0]) // 16)
            return True

        if len({index for index, _ in choices}) < 2:
            return True
        if kind != "object":
            return apart(choices)
        counts = Counter(
            name for _, rules in choices for name in dict.fromkeys(_names(rules, "required"))
        )
        return any(
            apart(
                (index, branch.rules)
                for index, rules in choices
                for branch in self._document.branches(self._nodes_of(rules, name))
            )
            for name, count in counts.items()
            if count == len(choices)
        )


def _all(rules: Rules, keyword: str) -> list[Any]:
    return [rule[keyword] for rule in rules if keyword in rule]


def _names(rules: Rules, keyword: str) -> list[str]:
    return [name for names in _all(rules, keyword) for name in names]


def _kinds(rules: Rules) -> list[str]:
    kinds = set(KINDS)
    for names in _all(rules, "type"):
        kinds &= {*names, "integer"} if "number" in names else {*names}
    return [
        kind for kind in KINDS if kind in kinds and (kind != "integer" or "number" not in kinds)
    ]


def _is_of(value: Any, kind: str) -> bool:
    own = kind_of(value)
    if own in ("integer", "number"):
        return kind == "number" or (kind == "integer" and value % 1 == 0)
    return own == kind


def _counts(rules: Rules, kind: str) -> tuple[int, int | None]:
    name = COUNTED.get(kind)
    least = max(_all(rules, f"min{name}"), default=0)
    most = min(_all(rules, f"max{name}"), default=_MOST_COUNTED)
    # No answer gets that far.
    return int(min(least, _MOST_COUNTED)), int(most) if most < _MOST_COUNTED - 1 else None


def _contradicts(rules: Rules, kind: str) -> bool:
    if kind in ("integer", "number"):
        return scalars.is_empty_range(rules, kind == "integer")
    least, most = _counts(rules, kind)
    return most is not None and least > most


def _without(form: Form, names: list[str]) -> Form:
    return replace(form, properties={**form.properties, **dict.fromkeys(names, NOTHING)})
