"""What the chart accepts and refuses."""

import json
import tomllib

import pytest
import yaml

from tests.helm.chart import (
    CHART,
    EVERYTHING,
    KUBERAY,
    NAME,
    PRESETS,
    ROOT,
    helm,
    pods_of,
    render,
    template,
)

SERVICE_MONITOR = {"serviceMonitor": {"enabled": True}}
REFUSED = [
    ({"image": {"repository": ""}}, "image.repository is required"),
    ({"model": ""}, "model is required"),
    ({"release": "a" * 32}, "choose a release name"),
    ({"release": "7b"}, "choose a release name"),
    ({"hostsPerServer": 3, "tp": 2}, "each host needs a rank"),
    ({"hostsPerServer": 3, "replicasPerServer": 2}, "a host would be idle"),
    ({"loraRevision": "main"}, "loraRevision needs an adapter"),
    ({"draftRevision": "main"}, "draftRevision needs a drafter from the hub"),
    ({"extraArgs": ["--tp", 2]}, "set the value tp instead"),
    ({"extraArgs": ["--api-key=secret"]}, "set the value secrets.apiKey instead"),
    ({"extraEnv": [{"name": "HF_TOKEN", "value": "x"}]}, "set the value secrets.hubToken"),
    ({"extraArgs": ["--allow-unauthenticated"]}, "set the value allowUnauthenticated instead"),
    ({"allowUnauthenticated": True, "secrets": {"apiKey": "key"}}, "cannot go with secrets.apiKey"),
    ({"podLabels": {"app.kubernetes.io/name": "x"}}, "the chart selects its pods by it"),
    ({"secrets": {"rayToken": "token"}}, "secrets.rayToken needs hostsPerServer above 1"),
    ({"cache": {"existingClaim": "models", "persistent": False}}, "cache.existingClaim cannot"),
    ({"cache": {"existingClaim": "models", "storageClass": "fast"}}, "cache.storageClass cannot"),
    ({"service": {"grpcPort": 8000}}, "must differ"),
    ({"networkPolicy": {"enabled": False, "clients": [{}]}}, "needs networkPolicy.enabled"),
    ({"hostsPerServer": 2, "disruptionBudget": {"maxUnavailable": 2}}, "must be 0 or 1"),
    ({"secrets": {"tls": "tls"}, "monitoring": SERVICE_MONITOR}, "tlsConfig is required"),
    (
        {"monitoring": {"serviceMonitor": {"enabled": True, "tlsConfig": {"serverName": "x"}}}},
        "tlsConfig needs secrets.tls",
    ),
    ({"monitoring": {"prometheusRule": {"enabled": True}}}, "needs monitoring.serviceMonitor"),
    (KUBERAY | {"servers": 2}, "servers must be 1 with kuberay.enabled"),
    ({"kuberay": {"enabled": True}}, "needs cache.existingClaim or cache.persistent=false"),
    ({"replicas": 2}, "'replicas' not allowed"),
    ({"secrets": {"apikey": "key"}}, "'apikey' not allowed"),
    ({"resources": {"limit": {"cpu": 2}}}, "'limit' not allowed"),
    ({"tp": 0}, "/tp"),
    ({"hostsPerServer": "2"}, "/hostsPerServer"),
    ({"sharedMemory": "64m"}, "/sharedMemory"),
    ({"image": {"repository": "truedraft:0.1.0"}}, "/image/repository"),
]


@pytest.mark.parametrize("files", [[], *([path, EVERYTHING] for path in PRESETS.values())])
def test_helm_lint_passes(files):
    ran = helm("lint", "--strict", CHART, *(f"--values={path}" for path in files))
    assert ran.returncode == 0, ran.stdout + ran.stderr


@pytest.mark.parametrize(("values", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_impossible_values_are_refused_by_name(values, message):
    ran = template(**values)
    assert ran.returncode != 0
    assert message in ran.stderr


def test_extra_arguments_cannot_repeat_any_flag_that_the_chart_sets():
    flags = [argument.partition("=")[0] for argument in _server_args() if "=" in argument]
    assert len(flags) > 15
    for flag in flags:
        assert f"extraArgs cannot have {flag}:" in template(extraArgs=[flag, "1"]).stderr


def test_numbers_in_extra_arguments_keep_their_digits():
    assert _server_args()[-2:] == ["--kv-cache-tokens", "2000000"]


def test_the_charts_versions_are_the_projects():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert chart["appVersion"] == project["version"]
    assert f"ray=={chart['annotations']['truedraft/ray-version']}" in project["dependencies"]


def test_the_manual_names_every_value():
    def names(schema, prefix=""):
        for name, inner in schema["properties"].items():
            yield from (
                names(inner, f"{prefix}{name}.") if "properties" in inner else [prefix + name]
            )

    page = (ROOT / "docs/kubernetes.md").read_text()
    values = set(names(json.loads((CHART / "values.schema.json").read_text()))) - {"global"}
    assert {name for name in values if f"`{name}`" not in page} == set()


def _server_args():
    pod = pods_of(render(EVERYTHING))[f"{NAME}-server-0"]
    return pod["spec"]["containers"][0]["args"]
