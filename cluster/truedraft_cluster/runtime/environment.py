"""The variables that make Ray private and quiet. Ray reads some of them when it is imported."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

_SETTINGS = {
    # Despite its name, this keeps every listener on loopback on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    # One for the life of the process, because Ray keeps the first token that it reads.
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Ray's native code would take over SIGTERM, and print a stack trace.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
    "RAY_worker_niceness": "0",
    # Memory is planned before loading, and Ray would count other programs' against the ranks.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Workers then stay in the raylet's process group, and end with it.
    "RAY_process_group_cleanup_enabled": "0",
    # Nothing reads Ray's own records, and keeping them takes time from every round.
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
}


@contextmanager
def ray_environment() -> Iterator[None]:
    """Also hides the user's `RAY_*` variables, which are meant for some other cluster."""
    theirs = _replace_ray_variables(_SETTINGS)
    try:
        yield
    finally:
        _replace_ray_variables(theirs)


def _replace_ray_variables(variables: dict[str, str]) -> dict[str, str]:
    replaced = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("RAY_")}
    os.environ.update(variables)
    return replaced
