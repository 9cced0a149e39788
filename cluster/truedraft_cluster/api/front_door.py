"""The two listeners on their event loop, and the service behind them once there is an engine."""

from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack

from transformers import PreTrainedTokenizerFast

from truedraft_cluster.api.grpc.server import serve_grpc
from truedraft_cluster.api.http.server import serve_http
from truedraft_cluster.api.listeners import Endpoint, LoopThread
from truedraft_cluster.config import ListenOptions, ServiceOptions
from truedraft_cluster.engine import Engine
from truedraft_cluster.frontend.chat_check import check_chat
from truedraft_cluster.frontend.chat_template import load_chat_tokenizer, read_chat_template
from truedraft_cluster.frontend.service import Service
from truedraft_cluster.frontend.state import ServerState
from truedraft_workers.config.checkpoint import Checkpoint


class FrontDoor:
    """It listens until `stack` closes. Its methods are for the main thread."""

    def __init__(
        self,
        stack: ExitStack,
        grpc: Endpoint,
        http: Endpoint,
        listen: ListenOptions,
        options: ServiceOptions,
    ) -> None:
        self._options = options
        path = options.chat_template
        self._template = read_chat_template(path) if path else None
        self._tokenizer: PreTrainedTokenizerFast | None = None
        self._state = state = ServerState()
        self._loop = loop = stack.enter_context(LoopThread())
        self.grpc_address = str(stack.enter_context(loop.within(serve_grpc(state, grpc, listen))))
        self.http_address = str(stack.enter_context(loop.within(serve_http(state, http, listen))))

    def check(self, target: Checkpoint) -> None:
        """Refuses a model whose weights are not worth downloading."""
        check_chat(target, self._template, self._options.needs_chat)

    def load_tokenizer(self, target: Checkpoint) -> PreTrainedTokenizerFast:
        """Loads it once, so that an early call saves time when the engine is ready."""
        if self._tokenizer is None:
            self._tokenizer = load_chat_tokenizer(target, self._template)
        return self._tokenizer

    def serving(self, engine: Engine) -> AbstractContextManager[Future[None]]:
        service = Service(engine, self.load_tokenizer(engine.target), self._options)
        return self._loop.within(self._state.serving(service))

    def drain(self) -> Future[None]:
        return self._loop.start(self._state.drain())
