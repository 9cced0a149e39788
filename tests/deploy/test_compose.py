"""The Compose file, as Compose itself reads it. No container runs."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.files import DEPLOY, ROOT, read_yaml
from tests.support.tools import find_tool
from truedraft_cli import app
from truedraft_cli.commands import serve
from truedraft_workers.utils.startup import SetupError


def read_by_compose(**variables):
    command = [find_tool("docker-compose"), "--env-file=/dev/null", "-f", DEPLOY / "compose.yaml"]
    command += ["config", "--format=json"]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def services_with(**variables):
    result = read_by_compose(GRAFANA_PASSWORD="chosen", **variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["services"]


@pytest.fixture(scope="module")
def services():
    return services_with()


@pytest.fixture
def options_of(monkeypatch):
    """What the real command makes of a line, just before it would start a server."""
    attempts = []

    def refuse(engine, listen, service):
        attempts.append((engine, listen))
        raise SetupError("far enough")

    def parse(arguments):
        app.run(arguments)
        return attempts.pop()

    monkeypatch.setenv("TRUEDRAFT_API_KEY", "as-the-entrypoint-or-the-user-sets-it")
    monkeypatch.setattr(serve, "running_server", refuse)
    return parse


def mounted(service):
    binds = (volume for volume in service["volumes"] if volume["type"] == "bind")
    return {volume["target"]: Path(volume["source"]) for volume in binds}


@pytest.mark.parametrize("variables", [{}, {"GRAFANA_PASSWORD": ""}])
def test_there_is_no_default_password(variables):
    result = read_by_compose(**variables)
    assert result.returncode and "GRAFANA_PASSWORD" in result.stderr


def test_ports_are_published_on_loopback_only(services):
    ports = [port for service in services.values() for port in service["ports"]]
    assert len(ports) == 4 and {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_the_server_listens_where_its_ports_and_prometheus_point(services, options_of):
    server = services["truedraft"]
    engine, listen = options_of(server["command"])
    assert engine.adapts and engine.draft_checkpoint and listen.host == "0.0.0.0"
    assert {port["target"] for port in server["ports"]} == {listen.http_port, listen.grpc_port}
    (job,) = read_yaml("prometheus/prometheus.yml")["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"truedraft:{listen.http_port}"]}]
    assert (Path(server["build"]["context"]) / server["build"]["dockerfile"]).is_file()


def test_variables_reach_the_server_only_if_they_are_set(services, options_of):
    assert set(services["truedraft"]["environment"].values()) == {None}
    server = services_with(MODEL="mine", DRAFT="none", TRUEDRAFT_API_KEY="sesame")["truedraft"]
    engine, _ = options_of(server["command"])
    assert (engine.model, engine.draft) == ("mine", None)
    assert server["environment"]["TRUEDRAFT_API_KEY"] == "sesame"


def test_the_first_start_makes_a_key_and_later_ones_keep_it(services, tmp_path):
    def start(volume, **variables):
        (tmp_path / volume).mkdir(exist_ok=True)
        path = f"{tmp_path}:{Path(sys.executable).parent}:/usr/bin:/bin"
        variables |= {"PATH": path, "HF_HOME": str(tmp_path / volume)}
        words = [word.replace("$$", "$") for word in server["entrypoint"] + server["command"]]
        key, *arguments = subprocess.check_output(words, env=variables, text=True).splitlines()
        assert arguments == server["command"]
        return key

    server = services["truedraft"]
    (tmp_path / "truedraft").write_text('#!/bin/sh\nprintf "%s\\n" "$TRUEDRAFT_API_KEY" "$@"\n')
    (tmp_path / "truedraft").chmod(0o700)
    first = start("one")
    assert len(first) == 64 and start("one") == start("one", TRUEDRAFT_API_KEY="") == first
    assert (tmp_path / "one/api-key").stat().st_mode & 0o077 == 0
    assert start("two") != first
    assert start("one", TRUEDRAFT_API_KEY="sesame") == "sesame"


def test_grafana_is_provisioned_with_files_that_exist(services):
    assert (mounted(services["prometheus"])["/etc/prometheus"] / "prometheus.yml").is_file()
    files = mounted(services["grafana"])
    assert all(path.exists() for path in files.values())
    (provider,) = read_yaml("grafana/provisioning/dashboards/truedraft.yml")["providers"]
    home = services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert Path(home).parent == Path(provider["options"]["path"])
    assert files[home] == DEPLOY / "grafana/dashboard.json"
    (source,) = read_yaml("grafana/provisioning/datasources/prometheus.yml")["datasources"]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    interval = read_yaml("prometheus/prometheus.yml")["global"]["scrape_interval"]
    assert source["jsonData"]["timeInterval"] == interval


def test_the_manuals_docker_run_line_starts_a_server(options_of):
    manual = (ROOT / "docs/deployment.md").read_text().replace("\\\n", "")
    (line,) = re.findall(
        r"^\$ docker run .* -e TRUEDRAFT_API_KEY .* truedraft:cpu +(serve .*)", manual, re.M
    )
    _, listen = options_of(shlex.split(line))
    assert listen.host == "0.0.0.0"
