"""Grids of test settings, of which a seeded sample runs by default and the rest with --full."""

import itertools
import random

import pytest
from hypothesis import settings

is_full = False
"""Whether pytest was given --full. It is set before any test module is imported."""


def grid(crossed, dealt, seed=0):
    """One pytest parameter, a dict of settings, for each combination of the `crossed` axes.

    A `dealt` axis adds no cells: its values are spread evenly over them. The default sample holds
    every value of every axis.
    """
    generator = random.Random(seed)
    cells = [dict(zip(crossed, row, strict=True)) for row in itertools.product(*crossed.values())]
    generator.shuffle(cells)
    for name, values in dealt.items():
        for cell, value in zip(cells, _deal(values, generator), strict=False):
            cell[name] = value
    parameters, seen = [], set()
    for cell in cells:
        marks = [pytest.mark.full] if seen.issuperset(cell.items()) else []
        seen.update(cell.items())
        name = ",".join(f"{axis}={value}" for axis, value in cell.items()).replace(" ", "")
        parameters.append(pytest.param(cell, id=name, marks=marks))
    return parameters


def sampled(values, *by_default):
    """Parameters of which only `by_default` run without --full."""
    return [
        each if each in by_default else pytest.param(each, marks=pytest.mark.full)
        for each in values
    ]


def examples(count):
    """Gives a Hypothesis test this many examples with --full, and a third of them without."""
    return settings(max_examples=count if is_full else count // 3)


def _deal(values, generator):
    while True:
        yield from generator.sample(list(values), len(values))
