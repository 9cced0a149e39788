"""A replica's ranks without Ray: a lone one in this process, and several in child processes."""

import gc
import multiprocessing
import signal
import tempfile
import threading
import uuid
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from truedraft_cluster.messages import ReplicaLostError
from truedraft_cluster.placement.blueprint import Blueprint
from truedraft_cluster.placement.transport import choose_transport
from truedraft_cluster.runtime.footprint import SHARED_MEMORY
from truedraft_workers.errors import SetupError
from truedraft_workers.plan import Plan, RoundResult
from truedraft_workers.progress import Progress
from truedraft_workers.rank import Rank
from truedraft_workers.spec import Group, RankInfo, RankSpec


class LocalRanks:
    """`close` must follow, however far `load` got."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        size = len(blueprint.rank_cores)
        transport = choose_transport(blueprint.options.transport, [""] * size)
        folder = SHARED_MEMORY if transport == "shm" else Path(tempfile.gettempdir())
        self.group = Group(size, transport, str(folder / f"truedraft-{uuid.uuid4().hex}"))
        self._rank: Rank | None = None
        self._children: list[Connection] = []
        self._endings = ExitStack()
        self._calling = threading.Lock()

    def load(self, progress: Progress) -> list[RankInfo]:
        specs = [self._blueprint.rank_spec(index, self.group) for index in range(self.group.size)]
        if len(specs) == 1:
            self._rank = Rank(specs[0], progress)
            return [self._rank.info]
        self._endings.callback(Path(self.group.meeting_path).unlink, missing_ok=True)
        # A process that has used CUDA cannot be forked.
        context = multiprocessing.get_context("spawn")
        for spec in specs:
            ours, theirs = context.Pipe()
            child = context.Process(target=_serve, args=(spec, theirs), daemon=True)
            child.start()
            theirs.close()
            self._children.append(ours)
            self._endings.callback(child.join)
            self._endings.callback(child.kill)
        return self._answers()

    def run(self, plan: Plan) -> RoundResult:
        result: RoundResult = self._rank.run(plan) if self._rank else self._call(plan)[0]
        return result

    def prepare_grammar(
        self, key: str, grammar: str, emitted: tuple[int, ...] = ()
    ) -> Future[str | None]:
        """Child processes compile between two rounds."""
        if self._rank:
            return self._rank.prepare_grammar(key, grammar, emitted)
        prepared: Future[str | None] = Future()
        prepared.set_result(next(filter(None, self._call((key, grammar, emitted))), None))
        return prepared

    def close(self) -> None:
        self._endings.close()
        if self._rank:
            self._rank.close()
            self._rank = None
            # The next engine may want this memory for other processes.
            gc.collect()
            torch.cuda.empty_cache()

    def _call(self, message: object) -> list[Any]:
        with self._calling:
            for child in self._children:
                with suppress(BrokenPipeError):  # Its answer will tell.
                    child.send(message)
            return self._answers()

    def _answers(self) -> list[Any]:
        """Raises at the first failure, since the other ranks would wait for that one for ever."""
        answers: dict[object, Any] = {}
        while waiting := [child for child in self._children if child not in answers]:
            ready = wait(waiting)
            child = next(each for each in waiting if each in ready)
            try:
                answers[child] = answer = child.recv()
            except (EOFError, ConnectionResetError):
                raise ReplicaLostError(f"rank {self._children.index(child)} died") from None
            if isinstance(answer, SetupError):
                raise answer
        return [answers[child] for child in self._children]


def _serve(spec: RankSpec, parent: Connection) -> None:
    """Any other exception ends the process, with its traceback on standard error."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        rank = Rank(spec)
    except SetupError as error:
        parent.send(error)
        return
    parent.send(rank.info)
    with suppress(EOFError):
        while True:
            asked = parent.recv()
            is_plan = isinstance(asked, Plan)
            parent.send(rank.run(asked) if is_plan else rank.prepare_grammar(*asked).result())
