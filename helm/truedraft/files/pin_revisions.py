"""A server's init container: it makes sure that the release's ConfigMap has each model's commit.

The first pod asks the hub. The kubelet gives the commit to that server, and to every later one.
"""

import http.client
import json
import os
import ssl
import sys
from pathlib import Path
from typing import Any

from truedraft_workers.loader.sources import resolve_commit
from truedraft_workers.utils.startup import SetupError

account, config_map, pins = Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])


def call(method: str, body: object = None) -> Any:
    """None if another pod has written since this one read."""
    connection = http.client.HTTPSConnection(
        os.environ["KUBERNETES_SERVICE_HOST"],
        int(os.environ["KUBERNETES_SERVICE_PORT"]),
        timeout=30,
        context=ssl.create_default_context(cafile=account / "ca.crt"),
    )
    headers = {
        "Authorization": f"Bearer {(account / 'token').read_text().strip()}",
        "Content-Type": "application/merge-patch+json",
    }
    try:
        connection.request(method, config_map, json.dumps(body) if body else None, headers)
        response = connection.getresponse()
        if response.status not in (200, 409):
            raise OSError(response.read().decode())
    except OSError as error:
        sys.exit(
            f"cannot keep the model's commit in {config_map}: {error}; let this pod reach the "
            "Kubernetes API, or give commits as revision, loraRevision and draftRevision"
        )
    return json.load(response) if response.status == 200 else None


for pin in pins.values():
    while pin["key"] not in (stored := call("GET")).get("data", {}):
        try:
            commit = resolve_commit(pin["model"], pin["revision"] or None)
        except SetupError as error:
            sys.exit(f"{pin['model']}: {error}")
        as_read = {"resourceVersion": stored["metadata"]["resourceVersion"]}
        call("PATCH", {"metadata": as_read, "data": {pin["key"]: commit}})
    print(json.dumps({"model": pin["model"], "commit": stored["data"][pin["key"]]}))
