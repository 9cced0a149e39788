"""A real API server judges the chart's objects, and the pods that would come of them."""

import pytest
import yaml

from tests.helm.chart import (
    CHART,
    EVERYTHING,
    KUBERAY,
    NAME,
    NAMESPACE,
    PRESETS,
    pods_of,
    render,
    the,
)
from tests.helm.control_plane import control_plane

CUSTOM_KINDS = ("RayCluster", "ServiceMonitor", "PrometheusRule")
LAYOUTS = {
    "as it is": ([], {}),
    "everything": ([EVERYTHING], {}),
    "kuberay": ([], KUBERAY | {"hostsPerServer": 2, "tp": 2}),
    "shared cache": ([], {"cache": {"existingClaim": "models"}, "servers": 0}),
}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("plane")) as plane:
        plane.add_restricted_namespace(NAMESPACE)
        # A dry run does not make it, and pods are refused without it.
        plane.check(f"kubectl --namespace={NAMESPACE} create serviceaccount {NAME} --save-config")
        yield plane


def dry_run(plane, manifests):
    """The Pod Security level is enforced on pods alone, so they go too."""
    built_in = [manifest for manifest in manifests if manifest["kind"] not in CUSTOM_KINDS]
    objects = [*built_in, *pods_of(manifests).values()]
    command = "kubectl apply --dry-run=server --warnings-as-errors --output=name --filename=-"
    return objects, plane.run(command, stdin=yaml.safe_dump_all(objects))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_is_accepted_in_a_restricted_namespace(plane, preset, layout):
    files, values = LAYOUTS[layout]
    objects, ran = dry_run(plane, render(PRESETS[preset], *files, **values))
    assert ran.returncode == 0, ran.stderr
    assert len(ran.stdout.splitlines()) == len(objects) >= 5


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"readynessProbe": {}}, "unknown field"),
        ({"resources": {"requests": {"cpu": 2}, "limits": {"cpu": 1}}}, "less than or equal"),
        ({"securityContext": {}}, "is forbidden: violates PodSecurity"),
    ],
)
def test_a_broken_manifest_is_refused(plane, change, complaint):
    manifests = render()
    server = the(manifests, "StatefulSet", f"{NAME}-server")
    server["spec"]["template"]["spec"]["containers"][0] |= change
    _, ran = dry_run(plane, manifests)
    assert ran.returncode != 0
    assert complaint in ran.stderr


def test_the_ray_token_is_random_and_outlasts_upgrades_and_rollbacks(plane):
    def token_after(command, release):
        plane.check(f"helm --namespace=tokens {command}")
        path = f"/api/v1/namespaces/tokens/secrets/{release}-truedraft-ray-token"
        return plane.call("GET", path)["data"]["auth_token"]

    plane.add_restricted_namespace("tokens")
    chart = f"{CHART} --set=image.repository=truedraft,model=example/target,hostsPerServer=2"
    first = token_after(f"install one {chart}", "one")
    assert token_after(f"upgrade one {chart} --set=image.tag=next,servers=2", "one") == first
    assert token_after("rollback one", "one") == first
    assert token_after(f"install two {chart}", "two") != first
