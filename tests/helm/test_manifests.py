"""What the rendered objects say, where no process or API server would show it."""

import json
import re
import subprocess

import pytest
import yaml

from tests.helm.chart import (
    CHART,
    EVERYTHING,
    KUBERAY,
    NAME,
    NAMESPACE,
    PRESETS,
    ROOT,
    helm,
    of_kind,
    pods_of,
    render,
    selects,
    the,
)
from tests.support.tools import find_tool

LAYOUTS = {
    "one pod": {},
    "workers": {"hostsPerServer": 3, "tp": 3, "servers": 2},
    "kuberay": KUBERAY | {"hostsPerServer": 3, "tp": 3},
}


@pytest.fixture(
    scope="module",
    params=[(preset, layout) for preset in PRESETS for layout in LAYOUTS],
    ids=", ".join,
)
def manifests(request):
    preset, layout = request.param
    return render(PRESETS[preset], **LAYOUTS[layout])


def containers_of(pod):
    return {container["name"]: container for container in pod["spec"]["containers"]}


def test_every_container_has_memory_mounted_at_dev_shm(manifests):
    pods = pods_of(manifests).values()
    assert pods
    for pod in pods:
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        for container in pod["spec"]["containers"]:
            mounts = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
            source = volumes[mounts["/dev/shm"]]["emptyDir"]
            assert source["medium"] == "Memory"
            assert source["sizeLimit"].endswith("Gi")


def test_the_service_exposes_grpc_as_http2_on_the_servers_alone(manifests):
    service = the(manifests, "Service", NAME)["spec"]
    [port] = (port for port in service["ports"] if port["port"] == 50051)
    assert port["appProtocol"] == "kubernetes.io/h2c"
    for pod in pods_of(manifests).values():
        server = containers_of(pod).get("server")
        assert selects(service["selector"], pod) == bool(server)
        if server:
            assert {"name": port["targetPort"], "containerPort": 50051} in server["ports"]
            assert "--grpc-port=50051" in server["args"]


def test_a_port_with_tls_is_not_marked_as_plain_text():
    service = the(render(secrets={"tls": "tls"}), "Service", NAME)
    assert [port["appProtocol"] for port in service["spec"]["ports"]] == ["https", "https"]


def test_only_the_releases_pods_reach_anything_but_the_two_ports(manifests):
    policy = the(manifests, "NetworkPolicy")["spec"]
    ours = list(pods_of(manifests).values())
    stranger = next(iter(pods_of(render(release="other")).values()))
    assert policy["policyTypes"] == ["Ingress"]
    assert all(selects(policy["podSelector"], pod) for pod in ours)

    def ports_open_to(pod):
        return {
            port["port"]
            for rule in policy["ingress"]
            if "from" not in rule or any(selects(peer["podSelector"], pod) for peer in rule["from"])
            for port in rule.get("ports", [{"port": "all"}])
        }

    assert ports_open_to(stranger) == {"grpc", "http"}
    assert len(ours) == 1 or all("all" in ports_open_to(pod) for pod in ours)


def test_workers_get_neither_the_api_key_nor_the_tls_key():
    for name, pod in pods_of(render(EVERYTHING)).items():
        text = json.dumps(pod)
        assert ('"api-key"' in text) == ('"secretName": "tls"' in text) == ("-server-" in name)


def test_the_grace_period_covers_the_drain_and_the_workers_wait():
    pods = pods_of(render(hostsPerServer=2, drainSeconds=600))
    server, worker = pods[f"{NAME}-server-0"]["spec"], pods[f"{NAME}-worker1-0"]["spec"]
    pause, wait = (
        float(spec["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][-1])
        for spec in (server, worker)
    )
    assert "--drain-timeout=600" in server["containers"][0]["args"]
    for spec in (server, worker):
        assert pause + 600 < wait < spec["terminationGracePeriodSeconds"]


def test_a_ray_cluster_runs_our_commands_and_leaves_kuberay_nothing_to_inject():
    manifests = render(**KUBERAY, hostsPerServer=3)
    cluster = the(manifests, "RayCluster")
    assert not of_kind(manifests, "StatefulSet")
    assert cluster["metadata"]["annotations"] == {"ray.io/overwrite-container-cmd": "true"}
    token = the(manifests, "Secret", cluster["spec"]["authOptions"]["secretName"])
    assert list(token["data"]) == ["auth_token"]
    firsts = [pod["spec"]["containers"][0] for pod in pods_of(manifests).values()]
    assert [container["args"][0] for container in firsts] == ["head", "worker", "worker"]
    assert all({"livenessProbe", "readinessProbe"} <= container.keys() for container in firsts)
    assert the(manifests, "PodDisruptionBudget")["spec"]["minAvailable"] == 2


def test_the_service_monitor_scrapes_one_service():
    manifests = render(EVERYTHING)
    monitor = the(manifests, "ServiceMonitor")["spec"]
    [service] = (s for s in of_kind(manifests, "Service") if selects(monitor["selector"], s))
    [endpoint] = monitor["endpoints"]
    assert service["metadata"]["name"] == NAME
    assert (endpoint["port"], endpoint["scheme"]) == (service["spec"]["ports"][1]["name"], "https")


def test_a_packaged_chart_carries_the_alerts_and_the_dashboard(tmp_path):
    assert helm("package", CHART, "--destination", tmp_path).returncode == 0
    manifests = render(EVERYTHING, chart=next(tmp_path.glob("*.tgz")))

    dashboard = json.loads(
        the(manifests, "ConfigMap", f"{NAME}-dashboard")["data"]["truedraft.json"]
    )
    assert dashboard == json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())

    rules = the(manifests, "PrometheusRule")["spec"]
    scope = f'namespace="{NAMESPACE}",job="{NAME}"'
    for rule in (rule for group in rules["groups"] for rule in group["rules"]):
        selectors = re.findall(r"truedraft_\w+(.*?\}|.*)", rule["expr"])
        assert selectors
        assert all(selector.startswith("{" + scope) for selector in selectors)
        rule["expr"] = rule["expr"].replace("{" + scope + "}", "").replace(scope + ",", "")
    assert rules == yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())


def test_alerts_fire_for_this_release_alone(tmp_path):
    rules = the(render(EVERYTHING), "PrometheusRule")["spec"]
    (tmp_path / "rules.yml").write_text(yaml.safe_dump(rules))
    targets = [
        f'namespace="{namespace}",job="{job}",instance="{index}"'
        for index, (namespace, job) in enumerate([(NAMESPACE, NAME), ("x", NAME), (NAMESPACE, "x")])
    ]
    series = {"truedraft_inexact": "1x10", "truedraft_replica_up": "1", "up": "1 0x9"}
    test = {
        "input_series": [
            {"series": f"{name}{{{target}}}", "values": values}
            for name, values in series.items()
            for target in targets
        ],
        "promql_expr_test": [
            {
                "expr": 'count by (namespace, job, instance) (ALERTS{alertstate="firing"})',
                "eval_time": "5m",
                "exp_samples": [{"labels": f"{{{targets[0]}}}", "value": 2}],
            }
        ],
        "interval": "1m",
    }
    path = tmp_path / "test.yml"
    path.write_text(yaml.safe_dump({"rule_files": ["rules.yml"], "tests": [test]}))
    ran = subprocess.run(
        [find_tool("promtool"), "test", "rules", path], capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
