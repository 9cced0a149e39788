"""The key and the model's commit that a release keeps, on a real API server."""

import base64
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helm.chart import CHART, NAME, RELEASE, of_kind, pods_of, render
from tests.helm.control_plane import control_plane
from tests.support.hub import MockHub

TARGET, DRAFTER = "example/target", "example/drafter"
VALUES = f"--set=image.repository=truedraft,model={TARGET},draft={DRAFTER}"
COMMIT = "a" * 40


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("plane")) as plane:
        yield plane


def server_of(manifests):
    return pods_of(manifests)[f"{NAME}-server-0"]["spec"]


def key_secret(pod):
    return next((v["secret"]["secretName"] for v in pod["volumes"] if v["name"] == "api-key"), None)


def test_a_release_has_a_random_key_that_outlasts_upgrades_and_rollbacks(plane):
    def key_after(command, release="one"):
        notes = plane.check(f"helm --namespace=keys {command}")
        path = f"/api/v1/namespaces/keys/secrets/{release}-truedraft-api-key"
        key = base64.b64decode(plane.call("GET", path)["data"]["api-key"]).decode()
        assert key not in notes
        for line in notes.splitlines():
            if "get secret" in line:
                shown.append(plane.check(line))
        return key

    shown = []
    plane.add_restricted_namespace("keys")
    first = key_after(f"install one {CHART} {VALUES}")
    assert len(first) >= 32 and shown == [first]
    assert key_after(f"upgrade one {CHART} {VALUES},servers=2") == first
    assert key_after("rollback one") == first
    assert key_after(f"install two {CHART} {VALUES}", "two") != first


@pytest.mark.parametrize(
    ("values", "secret", "made"),
    [
        ({}, f"{NAME}-api-key", 1),
        ({"allowUnauthenticated": None}, f"{NAME}-api-key", 1),  # As after --reuse-values
        ({"secrets": {"apiKey": "mine"}}, "mine", 0),
        ({"allowUnauthenticated": True}, None, 0),
    ],
)
def test_a_server_has_keys_unless_the_values_opt_out(values, secret, made):
    manifests = render(**values)
    pod = server_of(manifests)
    arguments = pod["containers"][0]["args"]
    assert (key_secret(pod), len(of_kind(manifests, "Secret"))) == (secret, made)
    assert ("--api-keys-file=/api-key/api-key" in arguments) == (secret is not None)
    assert ("--allow-unauthenticated" in arguments) == (secret is None)


def test_an_adapter_is_pinned_as_the_model_is():
    def text(**values):
        return json.dumps(render(revision=COMMIT, **values))

    assert '"--lora-revision=$(LORA_COMMIT)"' in text(lora="example/adapter")
    assert f'"--lora-revision={COMMIT}"' in text(lora="example/adapter", loraRevision=COMMIT)
    folder = text(lora="/models/adapter")
    assert '"--lora=/models/adapter"' in folder and "revisions" not in folder


@pytest.mark.parametrize("values", [{"revision": COMMIT}, {"model": "/models/target"}])
def test_a_commit_or_a_folder_needs_no_access_to_the_api(values):
    manifests = render(**values)
    assert not of_kind(manifests, "Role") and "initContainers" not in server_of(manifests)


class Release:
    """Starts server pods as far as their arguments, each with an empty cache."""

    def __init__(self, plane, hub, folders):
        self._plane, self._hub, self._folders = plane, hub, folders
        plane.add_restricted_namespace("pins")

    def helm(self, command):
        self._plane.check(f"helm --namespace=pins {command}")

    def publish(self, name, branch="main"):
        folder = self._folders.mktemp("commit")
        (folder / "config.json").write_text("{}")
        return self._hub.publish(name, folder, branch)

    def start_pod(self):
        path = f"/apis/apps/v1/namespaces/pins/statefulsets/{NAME}-server"
        pod = self._plane.call("GET", path)["spec"]["template"]["spec"]
        [init], [server] = pod["initContainers"], pod["containers"]
        folder = self._folders.mktemp("pod")
        token = self._plane.check(f"kubectl -n pins create token {pod['serviceAccountName']}")
        (folder / "token").write_text(token)
        (folder / "ca.crt").write_bytes(self._plane.authority.read_bytes())
        arguments = [str(folder) if word == "/kubernetes" else word for word in init["args"]]
        variables = {"HF_HOME": str(folder), "HF_ENDPOINT": self._hub.url, "HOME": str(folder)}
        variables |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "PATH": os.environ["PATH"]}
        variables |= {"KUBERNETES_SERVICE_PORT": str(self._plane.port)}
        command = [sys.executable, *init["command"][1:], *arguments]
        ran = subprocess.run(command, env=variables, capture_output=True, text=True)
        if ran.returncode:
            return ran.stderr
        line = json.dumps(server["args"])
        for variable in server["env"]:
            if source := variable.get("valueFrom", {}).get("configMapKeyRef"):
                data = self._plane.call(
                    "GET", f"/api/v1/namespaces/pins/configmaps/{source['name']}"
                )
                line = line.replace(f"$({variable['name']})", data["data"][source["key"]])
        flags = dict(word.partition("=")[::2] for word in json.loads(line))
        return flags["--revision"], flags["--draft-revision"]


@pytest.mark.full
def test_all_pods_keep_the_commits_that_the_first_one_saw(plane, tmp_path_factory):
    hub = MockHub()
    try:
        release = Release(plane, hub, tmp_path_factory)
        release.helm(f"install {RELEASE} {CHART} {VALUES}")
        assert "the hub offers no such model" in release.start_pod()
        first = release.publish(TARGET), release.publish(DRAFTER)
        with ThreadPoolExecutor() as pool:
            assert set(pool.map(lambda _: release.start_pod(), range(2))) == {first}

        release.publish(TARGET), release.publish(DRAFTER)
        release.helm(f"upgrade {RELEASE} {CHART} {VALUES},servers=2,image.tag=next")
        assert release.start_pod() == first

        other = release.publish(TARGET, "other")
        release.helm(f"upgrade {RELEASE} {CHART} {VALUES},revision=other")
        assert release.start_pod() == (other, first[1])
        release.helm(f"rollback {RELEASE}")
        assert release.start_pod() == first
    finally:
        hub.stop()
    account = f"--as=system:serviceaccount:pins:{NAME}"
    for what in ("get secrets", "patch configmaps/other", "create configmaps"):
        assert plane.run(f"kubectl -n pins auth can-i {what} {account}").stdout == "no\n"
