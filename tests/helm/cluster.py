"""A cluster with the Secrets that an operator would make, a gated model on a hub, and a client."""

import http.client
import json
import ssl
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import trustme

from tests.helm.chart import NAME, PRESETS, render
from tests.helm.network import NODE_IP, POD_IPS, pod_network
from tests.helm.node import Node
from tests.support.hub import MockHub
from tests.support.server import PATIENCE_SECONDS, run_truedraft

MODEL, KEY, HUB_TOKEN = "example/target", "the-key", "the-hub-token"
PROMPT, TOKENS = "Hello", 8


class Hub(MockHub):
    """On the pod network. It answers only while `open` is set."""

    def __init__(self):
        self.open = threading.Event()
        self.open.set()
        super().__init__()

    def server_bind(self):
        self.socket.bind((NODE_IP, 0))
        self.server_port = self.socket.getsockname()[1]

    def finish_request(self, *arguments):
        self.open.wait(PATIENCE_SECONDS)
        super().finish_request(*arguments)


class Api(HTTPServer):
    """Kubernetes' ConfigMaps, on the pod network. test_defaults.py has the real API server."""

    def __init__(self, authority):
        super().__init__((NODE_IP, 0), _ApiHandler)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert(NODE_IP).configure_cert(context)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.authority, self.config_maps = authority.cert_pem.bytes(), {}
        port = str(self.socket.getsockname()[1])
        self.variables = {"KUBERNETES_SERVICE_HOST": NODE_IP, "KUBERNETES_SERVICE_PORT": port}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_bind(self):
        """Without the look-up of its own name."""
        self.socket.bind(self.server_address)


class _ApiHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        data = self.server.config_maps[self.path.rpartition("/")[2]]
        if self.command == "PATCH":
            data |= json.loads(self.rfile.read(int(self.headers["Content-Length"])))["data"]
        body = json.dumps({"metadata": {"resourceVersion": "1"}, "data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_PATCH = do_GET


class Cluster:
    def __init__(self, stack, folder, model):
        self._stack, self._folder = stack, folder
        self._network = stack.enter_context(pod_network())
        with self._network.at(NODE_IP):
            self.hub = Hub()
        stack.callback(self.hub.stop)
        stack.callback(self.hub.open.set)
        self.commit = self.hub.publish(MODEL, model)
        self.hub.repositories[MODEL].token = HUB_TOKEN
        authority, self._authority = trustme.CA(), folder / "ca.pem"
        authority.cert_pem.write_to_path(self._authority)
        with self._network.at(NODE_IP):
            self._api = stack.enter_context(Api(authority))
        stack.callback(self._api.shutdown)
        issued = authority.issue_cert(*POD_IPS)
        self._secrets = {
            "key": {"api-key": f"another-tenants\n{KEY}\n".encode()},
            "hub": {"token": HUB_TOKEN.encode()},
            "tls": {
                "tls.crt": issued.cert_chain_pems[0].bytes(),
                "tls.key": issued.private_key_pem.bytes(),
            },
        }

    def install(self, preset, **values):
        manifests = render(
            PRESETS[preset],
            model=MODEL,
            secrets={"apiKey": "key", "tls": "tls", "hubToken": "hub"},
            extraEnv=[{"name": "HF_ENDPOINT", "value": f"http://{NODE_IP}:{self.hub.server_port}"}],
            extraArgs=["--kv-cache-tokens", 2048, "--threads", 1],
            **values,
        )
        self.node = Node(self._network, self._api, self._folder, manifests, self._secrets)
        self._stack.callback(self.node.close)
        return self.node

    def generate(self):
        """Over gRPC."""
        address = self.node.endpoint(NAME, 50051)
        access = "--server", address, "--api-key", KEY, "--tls-ca", self._authority
        options = "--json", "--raw", "--max-tokens", TOKENS, "--ignore-eos"
        direct = {"no_proxy": address.partition(":")[0], "no_grpc_proxy": address.partition(":")[0]}
        with self._network.at(NODE_IP):
            ran = run_truedraft("generate", *access, *options, PROMPT, env=direct)
        assert ran.returncode == 0, ran.stderr
        return json.loads(ran.stdout)["token_ids"]

    def complete(self, key=KEY, **fields):
        """Over HTTP. Returns the response as soon as it has begun."""
        connection = http.client.HTTPSConnection(
            self.node.endpoint(NAME, 8000),
            context=ssl.create_default_context(cafile=self._authority),
            timeout=PATIENCE_SECONDS,
        )
        self._stack.enter_context(closing(connection))
        body = {"model": MODEL, "prompt": PROMPT, "temperature": 0, "ignore_eos": True} | fields
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        with self._network.at(NODE_IP):
            connection.request("POST", "/v1/completions", json.dumps(body), headers)
        return connection.getresponse()
