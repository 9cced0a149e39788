"""Stands in for a kubelet, the cluster's DNS and kube-proxy, as far as rendered manifests need."""

import base64
import re
import time
from concurrent.futures import ThreadPoolExecutor

from tests.helm.chart import NAMESPACE, of_kind, pods_of, selects, the
from tests.helm.container import Container
from tests.support.server import wait_until

PROBES = ("startupProbe", "livenessProbe", "readinessProbe")


class Pod:
    def __init__(self, manifest, node):
        self.manifest, self.network, self._node = manifest, node.network, node
        self.api = node.api
        self.ip = node.network.add_pod()
        self.folder = node.folder / self.ip
        self.etc = self.folder / "etc"
        self.etc.mkdir(parents=True)
        (self.etc / "nsswitch.conf").write_text("hosts: files\n")
        self.volumes = {v["name"]: self._make_volume(v) for v in manifest["spec"]["volumes"]}
        self.containers = {}

    def start(self):
        for spec in self.manifest["spec"].get("initContainers", []):
            container = Container(spec, self)
            assert container.wait() == 0, container.log
        for spec in self.manifest["spec"]["containers"]:
            self.containers[spec["name"]] = Container(spec, self)

    def restart(self):
        """As after running out of memory: nothing cleans up, and the address and volumes stay."""
        self.network.kill_all(self.ip)
        for container in self.containers.values():
            container.wait()
        self.start()

    def look_up(self, source):
        if secret := source.get("secretKeyRef"):
            return self._node.secrets[secret["name"]][secret["key"]].decode()
        if config_map := source.get("configMapKeyRef"):
            return self.api.config_maps[config_map["name"]][config_map["key"]]
        field = source["fieldRef"]["fieldPath"]
        if label := re.fullmatch(r"metadata\.labels\['(.*)'\]", field):
            return self.manifest["metadata"]["labels"][label[1]]
        return {"status.podIP": self.ip}[field]

    def passes(self, probe):
        return all(c.passes(probe) for c in self.containers.values() if probe in c.spec)

    def stop(self):
        """Stops the containers side by side, and returns their exit statuses."""

        def stop_one(container):
            container.run_pre_stop()
            container.terminate()
            return container.wait()

        with ThreadPoolExecutor() as pool:
            return list(pool.map(stop_one, self.containers.values()))

    def _make_volume(self, volume):
        if claim := volume.get("persistentVolumeClaim"):
            folder = self._node.folder / "claims" / claim["claimName"]
        else:
            folder = self.folder / volume["name"]
        folder.mkdir(parents=True, exist_ok=True)
        if secret := volume.get("secret"):
            for key, content in self._node.secrets[secret["secretName"]].items():
                (folder / key).write_bytes(content)
        elif "projected" in volume:
            (folder / "token").write_text("token")
            (folder / "ca.crt").write_bytes(self.api.authority)
        else:
            assert claim or "emptyDir" in volume, f"cannot make {volume}"
        return folder


class Node:
    def __init__(self, network, api, folder, manifests, secrets):
        """`secrets` holds the bytes of the user's own Secrets, by name and key."""
        self.network, self.folder, self._manifests = network, folder, manifests
        self.api = api
        api.config_maps = {m["metadata"]["name"]: {} for m in of_kind(manifests, "ConfigMap")}
        self.secrets = dict(secrets)
        for secret in of_kind(manifests, "Secret"):
            data = {key: base64.b64decode(text) for key, text in secret["data"].items()}
            self.secrets[secret["metadata"]["name"]] = data
        self.pods = {}

    def start(self, *names):
        """Starts these pods, or all. A pod that runs is killed, and comes back at a new address."""
        manifests = pods_of(self._manifests)
        names = names or list(manifests)
        for name in names:
            if name in self.pods:
                self.kill(name)
            self.pods[name] = Pod(manifests[name], self)
        self._publish_names()
        for name in names:
            self.pods[name].start()
        return [self.pods[name] for name in names]

    def kill(self, name):
        pod = self.pods.pop(name)
        self.network.remove_pod(pod.ip)
        for container in pod.containers.values():
            container.wait()
            print(f"--- {name}, {container.spec['name']}\n{container.log}")

    def close(self):
        for name in list(self.pods):
            self.kill(name)

    def wait_until_ready(self):
        def ready():
            time.sleep(0.25)  # Some probes start a process, and would slow the pods down.
            return all(pod.passes(probe) for probe in PROBES for pod in self.pods.values())

        wait_until(ready)

    def endpoint(self, service_name, port_number):
        """HOST:PORT of the one ready pod to which the Service would send a connection."""
        service = the(self._manifests, "Service", service_name)["spec"]
        [target] = (port["targetPort"] for port in service["ports"] if port["port"] == port_number)
        [address] = (
            f"{pod.ip}:{container.port(target)}"
            for pod in self._selected(service)
            if pod.passes("readinessProbe")
            for container in pod.containers.values()
            if target in (port["name"] for port in container.spec["ports"])
        )
        return address

    def _selected(self, service):
        return [pod for pod in self.pods.values() if selects(service["selector"], pod.manifest)]

    def _publish_names(self):
        """Pods are not ready when they start, so only some headless Services list them."""
        lines = ["127.0.0.1 localhost"]
        for service in of_kind(self._manifests, "Service"):
            name, spec = service["metadata"]["name"], service["spec"]
            if spec.get("clusterIP") == "None" and spec.get("publishNotReadyAddresses"):
                for pod in self._selected(spec):
                    lines.append(f"{pod.ip} {name}.{NAMESPACE}.svc")
                    if pod.manifest["spec"].get("subdomain") == name:
                        host = pod.manifest["metadata"]["name"]
                        lines.append(f"{pod.ip} {host}.{name}.{NAMESPACE}.svc")
        for name, pod in self.pods.items():
            (pod.etc / "hosts").write_text("\n".join([*lines, f"{pod.ip} {name}", ""]))
