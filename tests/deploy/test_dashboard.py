"""The dashboard's form, against the models that Grafana generates from its own schemas."""

import enum
import importlib
import json
import re
import subprocess
import sys
import types
import typing

import pytest
from grafana_foundation_sdk.models import dashboard as schema
from grafana_foundation_sdk.models import prometheus, units

from tests.deploy.files import DEPLOY, ROOT, dashboard, panels


def fits(value, kind):
    """The models themselves take any type, and drop keys that they do not know."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, each) for each in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin is list:
        return isinstance(value, list) and all(fits(item, arguments[0]) for item in value)
    if kind.__name__ == "Dataquery":
        kind = prometheus.Dataquery
    if hasattr(kind, "from_json"):
        return isinstance(value, dict) and not misfits(value, kind)
    if isinstance(kind, enum.EnumType):
        return value in [member.value for member in kind]
    return isinstance(value, (int, float) if kind is float else origin or kind)


def misfits(value, model):
    kinds = typing.get_type_hints(model)

    def is_known(key):
        name = re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), key)
        return any(fits(value[key], kinds[each]) for each in {name, f"{name}_val"} & set(kinds))

    return [key for key in value if not is_known(key)]


def test_it_fits_grafanas_schema():
    for panel in panels():
        plugin = importlib.import_module(f"grafana_foundation_sdk.models.{panel['type']}")
        field = panel["fieldConfig"]["defaults"]
        assert misfits(panel, schema.Panel) == [], panel["title"]
        assert misfits(panel.get("options", {}), plugin.Options) == [], panel["title"]
        if "custom" in field:
            assert misfits(field["custom"], plugin.FieldConfig) == [], panel["title"]
        unit = field.get("unit", "none")
        assert unit in vars(units).values() or unit.startswith("suffix:")
    assert misfits(dashboard(), schema.Dashboard) == []


@pytest.mark.parametrize(
    "mistake",
    [
        {"titel": "x"},
        {"gridPos": {"w": "12"}},
        {"targets": [{"exp": "up"}]},
        {"fieldConfig": {"defaults": {"color": {"mode": "rainbow"}}}},
    ],
)
def test_the_schema_check_finds_mistakes(mistake):
    assert misfits(panels()[0] | mistake, schema.Panel) == list(mistake)


def test_panels_have_their_own_ids_and_places():
    everything = dashboard()["panels"]
    assert len({panel["id"] for panel in everything}) == len(everything)
    cells = [
        (place["x"] + x, place["y"] + y)
        for place in (panel["gridPos"] for panel in everything)
        for x in range(place["w"])
        for y in range(place["h"])
    ]
    assert len(set(cells)) == len(cells) and max(x for x, _ in cells) == 23


def test_every_query_follows_the_variables_and_survives_a_counters_reset():
    for panel in panels():
        for target in panel["targets"]:
            assert panel["datasource"]["uid"] == target["datasource"]["uid"] == "${datasource}"
            found = re.findall(r"(\w+\()?(truedraft_\w+)(\{.*?\})?", target["expr"])
            assert found
            for function, name, matchers in found:
                assert matchers.startswith('{job=~"$job", instance=~"$instance"')
                is_counter = name.endswith(("_total", "_bucket", "_sum", "_count"))
                assert is_counter == (function in ("rate(", "increase(")), name


def test_the_file_is_what_its_script_prints():
    printed = subprocess.check_output([sys.executable, "-B", DEPLOY / "grafana/make_dashboard.py"])
    assert json.loads(printed) == dashboard()


def test_the_manual_explains_every_panel():
    manual = (ROOT / "docs/metrics.md").read_text()
    assert [panel["title"] for panel in panels() if panel["title"] not in manual] == []
