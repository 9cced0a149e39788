"""A real etcd and kube-apiserver on loopback, and on request the real controllers. No pod runs."""

import json
import os
import secrets
import socket
import ssl
import subprocess
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import trustme

from tests.support.server import wait_until
from tests.support.tls import make_tls
from tests.support.tools import find_tool


class ControlPlane:
    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        self._processes = {}
        self._token = secrets.token_hex(16)
        self._tls, self.authority = make_tls(folder)
        self._etcd_port, self._peer_port, self.port = _free_ports(3)
        self._url = f"https://127.0.0.1:{self.port}"
        trust = urllib.request.HTTPSHandler(
            context=ssl.create_default_context(cafile=self.authority)
        )
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trust)
        tools = (str(Path(find_tool(name)).parent) for name in ("helm", "kubectl"))
        self._environment = {
            "PATH": os.pathsep.join([*tools, os.environ["PATH"]]),
            "HOME": str(folder),
            "KUBECONFIG": str(self._write_kubeconfig()),
        }

    def start(self):
        etcd = f"http://127.0.0.1:{self._etcd_port}"
        self._start(
            "etcd",
            f"--data-dir={self._folder}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls=http://127.0.0.1:{self._peer_port}",
        )
        tokens, key = self._folder / "tokens.csv", self._folder / "accounts.pem"
        tokens.write_text(f"{self._token},admin,1,system:masters\n")
        trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.write_to_path(key)
        self._start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.port}",
            "--endpoint-reconciler-type=none",
            f"--tls-cert-file={self._tls.certificate_chain}",
            f"--tls-private-key-file={self._tls.private_key}",
            f"--token-auth-file={tokens}",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://localhost",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-cluster-ip-range=10.0.0.0/24",
        )
        wait_until(self._is_ready)

    def start_controllers(self):
        self._start(
            "kube-controller-manager",
            f"--kubeconfig={self._environment['KUBECONFIG']}",
            "--controllers=statefulset,disruption,serviceaccount",
            "--leader-elect=false",
            "--secure-port=0",
        )

    def run(self, command, stdin="", cwd=None):
        """Runs a shell command, whose `helm` and `kubectl` reach this API server."""
        return subprocess.run(
            ["bash", "-euo", "pipefail", "-c", command],
            env=self._environment,
            input=stdin,
            cwd=cwd,
            capture_output=True,
            text=True,
        )

    def check(self, command, **options):
        ran = self.run(command, **options)
        assert ran.returncode == 0, f"{command}\n{ran.stdout}{ran.stderr}"
        return ran.stdout

    def call(self, method, path, body=None):
        """Raises `HTTPError`."""
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": f"application/{kind}"}
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(self._url + path, data, headers, method=method)
        with self._opener.open(request) as response:
            return response.read() if path == "/readyz" else json.load(response)

    def add_restricted_namespace(self, name):
        labels = {
            f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")
        }
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        with suppress(urllib.error.HTTPError):  # The controllers make one too, if they run.
            account = {"metadata": {"name": "default"}}
            self.call("POST", f"/api/v1/namespaces/{name}/serviceaccounts", account)

    def pods(self, namespace):
        items = self.call("GET", f"/api/v1/namespaces/{namespace}/pods")["items"]
        return {pod["metadata"]["name"]: pod for pod in items}

    def report(self, namespace, *names, ready=True):
        """Says what a kubelet would say of running pods."""
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": str(ready)}]}
        for name in names:
            path = f"/api/v1/namespaces/{namespace}/pods/{name}/status"
            self.call("PATCH", path, {"status": status})

    def _start(self, name, *arguments):
        with open(self._folder / f"{name}.log", "w") as log:
            process = subprocess.Popen(
                [find_tool(name), *arguments], env={}, stdout=log, stderr=log
            )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        self._processes[name] = process

    def _is_ready(self):
        for name, process in self._processes.items():
            assert process.poll() is None, (self._folder / f"{name}.log").read_text()
        with suppress(OSError):
            return self.call("GET", "/readyz")
        return False

    def _write_kubeconfig(self):
        cluster = {"server": self._url, "certificate-authority": str(self.authority)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path = self._folder / "kubeconfig"
        path.write_text(json.dumps(config))
        path.chmod(0o600)
        return path


@contextmanager
def control_plane(folder):
    with ExitStack() as stack:
        plane = ControlPlane(folder, stack)
        plane.start()
        yield plane


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [bound.getsockname()[1] for bound in sockets]
