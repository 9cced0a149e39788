"""A coordinator actor, as the front door sees it."""

from collections.abc import Sequence
from typing import Any

from ray.exceptions import RayError

from truedraft_cluster.messages import ReplicaInfo, ReplicaLostError, Request, Update
from truedraft_cluster.runtime.failures import describe_failure


class RayReplica:
    """A `Replica`. One task at a time may call `receive`."""

    def __init__(self, coordinator: Any, info: ReplicaInfo) -> None:
        self._coordinator = coordinator
        self._receiving: Any = None
        self.info = info

    async def send(self, arrivals: Sequence[Request], cancelled: Sequence[str]) -> None:
        await _answer(self._actor().send.remote(list(arrivals), list(cancelled)))

    async def receive(self) -> list[Update]:
        actor = self._actor()
        # The call outlives a cancelled wait, so that the updates in its answer are not lost.
        if self._receiving is None:
            self._receiving = actor.receive.remote()
        updates: list[Update] = await _answer(self._receiving)
        self._receiving = None
        return updates

    async def metrics(self) -> bytes:
        text: bytes = await _answer(self._actor().metrics.remote())
        return text

    def close(self) -> None:
        """Lets go of Ray's objects, which must not be used once Ray has stopped."""
        self._coordinator = self._receiving = None

    def _actor(self) -> Any:
        if self._coordinator is None:
            raise ReplicaLostError("the engine has stopped")
        return self._coordinator


async def _answer(call: Any) -> Any:
    try:
        answer = await call
    except RayError as error:
        raise ReplicaLostError(describe_failure("the coordinator", error)) from error
    if isinstance(answer, ReplicaLostError):
        raise answer
    return answer
