"""A coordinator actor, as the front door sees it."""

from collections.abc import Sequence
from typing import Any

from ray.exceptions import RayError

from truedraft_cluster.messages import ReplicaInfo, ReplicaLostError, Request, Update
from truedraft_cluster.runtime.failures import log_traceback, loss_of


class RayReplica:
    """A `Replica`. One task at a time may call `receive`."""

    def __init__(self, coordinator: Any, info: ReplicaInfo) -> None:
        self._coordinator = coordinator
        self._receiving: Any = None
        self._logged_causes: set[str] = set()
        self.info = info

    async def send(self, arrivals: Sequence[Request], cancelled: Sequence[str]) -> None:
        await self._answer(self._actor().send.remote(list(arrivals), list(cancelled)))

    async def receive(self) -> list[Update]:
        actor = self._actor()
        # The call outlives a cancelled wait, so that the updates in its answer are not lost.
        if self._receiving is None:
            self._receiving = actor.receive.remote()
        updates: list[Update] = await self._answer(self._receiving)
        self._receiving = None
        return updates

    async def metrics(self) -> bytes:
        text: bytes = await self._answer(self._actor().metrics.remote())
        return text

    def close(self) -> None:
        """Lets go of Ray's objects, which must not be used once Ray has stopped."""
        self._coordinator = self._receiving = None

    def _actor(self) -> Any:
        if self._coordinator is None:
            raise ReplicaLostError("the engine has stopped")
        return self._coordinator

    async def _answer(self, call: Any) -> Any:
        try:
            answer = await call
        except RayError as error:
            answer = loss_of("the coordinator", error)
        if not isinstance(answer, ReplicaLostError):
            return answer
        # Every call after a loss reports it again.
        if str(answer) not in self._logged_causes:
            self._logged_causes.add(str(answer))
            log_traceback(answer)
        raise answer
