"""Runs a coordinator's rounds for as long as there is work, and keeps their updates."""

import threading
import traceback

from truedraft_cluster.coordinator.core import Coordinator
from truedraft_cluster.messages import ReplicaLostError, Update


class RoundLoop:
    """The next round never waits for the front door to fetch the last one's updates."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._updates: list[Update] = []
        self._changed = threading.Condition()
        self.lost: ReplicaLostError | None = None
        self._rounds = threading.Thread(target=self._run, name="rounds", daemon=True)
        self._rounds.start()

    def receive(self) -> list[Update] | ReplicaLostError:
        """Waits for updates. Those of rounds that were completed come before a loss."""
        with self._changed:
            self._changed.wait_for(lambda: self._updates or self.lost)
            if self.lost and not self._updates:
                return self.lost
            updates, self._updates = self._updates, []
            return updates

    def lose(self, cause: str) -> None:
        self._keep(ReplicaLostError(cause))

    def stop(self, cause: str) -> None:
        """Returns once no round is under way, and none will start."""
        self.lose(cause)
        self._coordinator.retire()
        self._rounds.join()

    def _keep(self, loss: ReplicaLostError) -> None:
        """Only the first, since later ones follow from it."""
        with self._changed:
            self.lost = self.lost or loss
            self._changed.notify_all()

    def _run(self) -> None:
        try:
            while not self.lost:
                self._coordinator.wait_for_work()
                if updates := self._coordinator.run_round():
                    with self._changed:
                        self._updates += updates
                        self._changed.notify_all()
        except ReplicaLostError as error:
            self._keep(error)
        except BaseException as error:  # a panic in the tokenizer is not an Exception
            loss = ReplicaLostError(f"the coordinator failed: {error!r}")
            loss.add_note(traceback.format_exc())
            self._keep(loss)
