"""One container of a pod, as a process under bubblewrap. This environment is its image.

It has the container's user, mounts, variables and read-only root, and no capabilities. Limits on
CPU, memory and volumes are not enforced.
"""

import http.client
import re
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import psutil

from tests.helm.chart import ROOT
from tests.helm.network import NODE_IP
from tests.support.server import PATIENCE_SECONDS, wait_until
from tests.support.tools import find_tool

_IMAGE = ("/usr", "/bin", "/lib", "/lib64", "/sys", sys.base_prefix, sys.prefix, ROOT)
_PATH = f"{Path(sys.executable).parent}:/usr/bin:/bin"


class Container:
    def __init__(self, spec, pod):
        self.spec, self.pod = spec, pod
        self.environment = dict(pod.api.variables)
        for variable in spec["env"]:
            source = variable.get("valueFrom")
            value = pod.look_up(source) if source else self._expand(variable["value"])
            self.environment[variable["name"]] = value
        self._log_path = pod.folder / f"{spec['name']}.log"
        command = [self._expand(word) for word in spec["command"] + spec["args"]]
        with open(self._log_path, "a") as log:
            self._sandbox = self._start(command, stdout=log, stderr=log)

    @property
    def log(self):
        return self._log_path.read_text()

    def execute(self, *command):
        with self._start(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            output = process.communicate()[0].decode()
        return subprocess.CompletedProcess(command, process.returncode, output)

    def passes(self, probe_name):
        assert self._sandbox.poll() is None, f"{self.spec['name']} has ended:\n{self.log}"
        probe = self.spec[probe_name]
        if "exec" in probe:
            return self.execute(*probe["exec"]["command"]).returncode == 0
        try:
            with self.pod.network.at(NODE_IP):
                return self._answers(probe, probe.get("timeoutSeconds", 1))
        except OSError:
            return False

    def port(self, name_or_number):
        named = {port["name"]: port["containerPort"] for port in self.spec["ports"]}
        return name_or_number if isinstance(name_or_number, int) else named[name_or_number]

    def run_pre_stop(self):
        ran = self.execute(*self.spec["lifecycle"]["preStop"]["exec"]["command"])
        assert ran.returncode == 0, ran.stdout

    def terminate(self):
        [process] = wait_until(psutil.Process(self._sandbox.pid).children)
        process.terminate()

    def wait(self):
        return self._sandbox.wait(PATIENCE_SECONDS)

    def _answers(self, probe, timeout):
        if "tcpSocket" in probe:
            address = self.pod.ip, self.port(probe["tcpSocket"]["port"])
            socket.create_connection(address, timeout).close()
            return True
        get = probe["httpGet"]
        address = self.pod.ip, self.port(get["port"])
        if get["scheme"] == "HTTPS":
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            connection = http.client.HTTPSConnection(*address, timeout=timeout, context=context)
        else:
            connection = http.client.HTTPConnection(*address, timeout=timeout)
        try:
            connection.request("GET", get["path"])
            return 200 <= connection.getresponse().status < 400
        finally:
            connection.close()

    def _expand(self, text):
        """As in Kubernetes, a variable that is not defined earlier stays as it is written."""
        return re.sub(r"\$\((\w+)\)", lambda found: self.environment.get(found[1], found[0]), text)

    def _start(self, command, **options):
        pod = self.pod.manifest
        security = pod["spec"]["securityContext"] | self.spec["securityContext"]
        sandbox = [find_tool("bwrap"), "--chdir", "/", "--cap-drop", "ALL"]
        sandbox += [
            "--unshare-user",
            "--uid",
            security["runAsUser"],
            "--gid",
            security["runAsGroup"],
        ]
        sandbox += ["--unshare-uts", "--hostname", pod["metadata"]["name"]]
        sandbox += ["--dev", "/dev", "--bind", "/proc", "/proc", "--ro-bind", self.pod.etc, "/etc"]
        for mount in self.spec["volumeMounts"]:
            kind = "--ro-bind" if mount.get("readOnly") else "--bind"
            sandbox += [kind, self.pod.volumes[mount["name"]], mount["mountPath"]]
        for path in _IMAGE:
            sandbox += ["--ro-bind-try", path, path]
        if security.get("readOnlyRootFilesystem"):
            sandbox += ["--remount-ro", "/"]
        with self.pod.network.at(self.pod.ip):
            return subprocess.Popen(
                [*map(str, sandbox), "--", *command],
                env={"PATH": _PATH} | self.environment,
                stdin=subprocess.DEVNULL,
                start_new_session=True,
                **options,
            )
