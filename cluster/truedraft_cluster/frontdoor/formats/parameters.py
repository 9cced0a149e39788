"""What a tool's schema says of each argument, for formats that write strings without quotes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from truedraft_cluster.frontdoor.grammars.document import KINDS
from truedraft_cluster.frontdoor.grammars.forms import Form, Schema

_LONGEST_BOUND = 64
"""Of a bare string. Counting far while looking for an end tag exhausts llguidance's lexer."""


@dataclass(frozen=True, slots=True)
class Value:
    types: frozenset[str] = frozenset(KINDS)
    is_bare: bool = True
    """False if a grammar can hold its strings only in quotes."""


@dataclass(frozen=True, slots=True)
class Parameters:
    listed: Mapping[str, Value] = field(default_factory=dict)
    other: Value = Value()


def read_parameters(schema: Schema) -> Parameters:
    """A name is read in one way, whichever of the schema's alternatives a call follows."""
    by_name: defaultdict[str | None, set[int]] = defaultdict(set)
    for form in schema.values[schema.root]:
        by_name[None].update(form.unlisted)
        for name, index in form.properties.items():
            by_name[name].add(index)
    known = {index: _own(schema.values[index]) for index in set[int]().union(*by_name.values())}

    def joined(indices: set[int]) -> Value:
        types = frozenset[str]().union(*(known[index].types for index in indices))
        return Value(types, all(known[index].is_bare for index in indices)) if types else Value()

    listed = {name: joined(indices) for name, indices in by_name.items() if name is not None}
    return Parameters(listed, joined(by_name[None]))


def _own(forms: Sequence[Form]) -> Value:
    is_bare = all(_may_be_bare(form) for form in forms if form.kind == "string")
    return Value(frozenset(form.kind for form in forms), is_bare)


def _may_be_bare(form: Form) -> bool:
    if form.enum is not None:
        return not any("parameter>" in str(text) for text in form.enum)
    return max(form.least, form.most or 0) <= _LONGEST_BOUND and not (
        form.patterns or form.keywords
    )
