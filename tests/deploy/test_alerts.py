"""`promtool` runs the rules over an hour of made-up series, with a sample each minute."""

import subprocess

import pytest
import yaml

from tests.deploy.files import DEPLOY, ROOT, alerts
from tests.support.tools import find_tool

MINUTES = 60


def steady(value):
    return f"{value}+0x{MINUTES}"


def rising(each_minute):
    return f"0+{each_minute}x{MINUTES}"


def lately(before, after, minutes):
    return f"{before}+0x{MINUTES - minutes - 1} {after}+0x{minutes}"


def reset_halfway(each_minute):
    return f"0+{each_minute}x{MINUTES // 2} 0+{each_minute}x{MINUTES // 2}"


def drafter(right, asked, shape=rising, labels=""):
    return {
        f"spec_right_first_choices_total{{{labels}}}": shape(right),
        f"spec_first_choices_total{{{labels}}}": shape(asked),
    }


def seconds(plain, spent, work="decode", shape=rising):
    return {
        f'spec_plain_seconds_total{{work="{work}"}}': shape(plain),
        f'spec_spent_seconds_total{{work="{work}"}}': shape(spent),
    }


def pool(used, kind="target", cached=0):
    return {
        f'kv_cache_used_tokens{{pool="{kind}"}}': used,
        f'kv_cache_cached_tokens{{pool="{kind}"}}': steady(cached),
        f'kv_cache_capacity_tokens{{pool="{kind}"}}': steady(1000),
    }


FIRST, SECOND = 'replica_up{replica="0"}', 'replica_up{replica="1"}'
LOSSES = 'replica_restarts_total{replica="0"}'
IDLE = {
    "up{}": steady(1),
    FIRST: steady(1),
    LOSSES: steady(0),
    "inexact{}": steady(0),
    "queued_requests{}": steady(0),
    "preemptions_total{}": steady(0),
    **drafter(0, 0),
    **seconds(0, 0),
    **seconds(0, 0, "prefill"),
    **pool(steady(0)),
}

# How a server differs from an idle one. No other alert may fire.
FIRING = {
    "the front door has gone": ("Unreachable", {"up{}": lately(1, 0, 20), FIRST: "1+0x39 stale"}),
    "no server ever starts": ("NoServer", {"up{}": steady(0), FIRST: "stale"}),
    "the only replica stays down": ("NoReplicaUp", {FIRST: lately(1, 0, 20)}),
    "both replicas stay down": ("NoReplicaUp", {FIRST: lately(1, 0, 20), SECOND: steady(0)}),
    "one of two stays down": ("ReplicaDown", {SECOND: lately(1, 0, 20)}),
    "three losses": ("ReplicaRestarts", {LOSSES: "0+0x39 1+0x4 2+0x4 3+0x10"}),
    "inexact kernels": ("Inexact", {"inexact{}": steady(1)}),
    "a wrong drafter": ("AcceptanceCollapsed", drafter(20, 400)),
    "a wrong drafter, rebuilt": ("AcceptanceCollapsed", drafter(20, 400, reset_halfway)),
    "a wrong drafter that auto only tries": ("AcceptanceCollapsed", drafter(1, 10)),
    "a wrong drafter on one replica of two": (
        "AcceptanceCollapsed",
        drafter(2800, 4000, labels='replica="0"') | drafter(20, 400, labels='replica="1"'),
    ),
    "too wide for the load": ("SpeculationLoses", drafter(280, 400) | seconds(30, 50)),
    "a lasting queue": ("Queueing", {"queued_requests{}": lately(0, 4, 20)}),
    "a full draft pool": ("KvPressure", pool(steady(500)) | pool(steady(950), "draft")),
    "lasting preemptions": ("KvPressure", {"preemptions_total{}": rising(3)}),
}
QUIET = {
    "idle": {},
    "busy without a drafter": seconds(40, 40) | seconds(20, 20, "prefill") | pool(steady(600)),
    "a good drafter": drafter(280, 400) | seconds(120, 55),
    "a good drafter, rebuilt": drafter(280, 400, reset_halfway)
    | seconds(120, 55, shape=reset_halfway),
    "auto has narrowed under load": drafter(7, 10) | seconds(58, 60),
    "lookup is rarely right": seconds(57, 60)
    | {"spec_proposed_drafts_total{}": rising(900), "spec_accepted_drafts_total{}": rising(9)},
    "too little traffic to judge": drafter(0, 2) | seconds(1, 2),
    "decoding repays slower prefill": seconds(60, 30) | seconds(20, 30, "prefill"),
    "one missed scrape": {"up{}": lately(1, 0, 0)},
    "another program is down": {'up{program="other"}': steady(0)},
    "a recovery": {FIRST: lately(1, 0, 2), LOSSES: lately(0, 1, 2)},
    "one of two recovers": {SECOND: lately(1, 0, 5)},
    "two losses": {LOSSES: "0+0x39 1+0x4 2+0x15"},
    "old losses": {LOSSES: lately(0, 9, 40)},
    "the front door started again": {LOSSES: lately(9, 0, 10)},
    "a burst of requests": {"queued_requests{}": "0+0x50 40 20 0+0x8"},
    "a pool full of cached prefixes": pool(steady(100), cached=900),
    "a briefly full pool": pool(lately(100, 1000, 4)) | {"preemptions_total{}": lately(0, 9, 4)},
}


def labelled(selector):
    name, _, labels = selector.removesuffix("}").partition("{")
    server = 'job="other",instance="b:9100"' if "other" in labels else 'job="td",instance="a:8000"'
    return f"{name if name == 'up' else 'truedraft_' + name}{{{server},{labels}}}"


def promtool(*arguments):
    command = [find_tool("promtool"), *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def assert_firing(names, changes, folder):
    series = [{"series": labelled(key), "values": each} for key, each in (IDLE | changes).items()]
    where = "" if names == ["NoServer"] else ',job="td",instance="a:8000"'
    expected = [f'{{alertname="Truedraft{name}"{where}}}' for name in names]
    check = {
        "expr": 'count by (alertname, job, instance) (ALERTS{alertstate="firing"})',
        "eval_time": f"{MINUTES}m",
        "exp_samples": [{"labels": labels, "value": 1} for labels in expected],
    }
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    suite = {"rule_files": [str(DEPLOY / "prometheus/alerts.yml")], "tests": [test]}
    (folder / "test.yml").write_text(yaml.safe_dump(suite))
    promtool("test", "rules", folder / "test.yml")


def test_the_configuration_and_its_rules_are_valid():
    promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")


@pytest.mark.parametrize("case", FIRING)
def test_one_alert_fires(case, tmp_path):
    name, changes = FIRING[case]
    assert_firing([name], changes, tmp_path)


@pytest.mark.parametrize("case", QUIET)
def test_no_alert_fires(case, tmp_path):
    assert_firing([], QUIET[case], tmp_path)


def test_every_alert_is_tested_and_explained():
    manual = (ROOT / "docs/metrics.md").read_text()
    assert {f"Truedraft{name}" for name, _ in FIRING.values()} == set(alerts())
    for name, rule in alerts().items():
        assert f"`{name}`" in manual
        assert set(rule["annotations"]) == {"summary", "description"}
        assert rule["labels"]["severity"] in ("warning", "critical")
