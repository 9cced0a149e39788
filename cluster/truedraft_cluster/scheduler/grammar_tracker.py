"""Keeps track of the grammars that the ranks hold for the coordinator's sequences."""

from collections.abc import Iterator
from concurrent.futures import Future
from itertools import count

from truedraft_cluster.protocol.engine import ReplicaLostError
from truedraft_cluster.scheduler.sequence import Sequence


class GrammarTracker:
    """Which grammars the ranks are compiling or may drop. The coordinator's lock guards it."""

    def __init__(self) -> None:
        self._keys = map(str, count())
        self._compiling: set[Sequence] = set()
        self._compiled: list[tuple[Sequence, Future[str | None]]] = []
        self._released: list[str] = []

    @property
    def has_work(self) -> bool:
        return bool(self._compiled or self._released)

    def expect(self, sequence: Sequence) -> None:
        """Gives the grammar a unique key, since a request's id may be used again."""
        sequence.grammar_key = next(self._keys)
        self._compiling.add(sequence)

    def mark_compiled(self, sequence: Sequence, compiled: Future[str | None]) -> None:
        self._compiled.append((sequence, compiled))

    def take_compiled(self) -> Iterator[tuple[Sequence, str | None]]:
        """Yields the live sequences whose grammars are ready, each with any error."""
        done, self._compiled = self._compiled, []
        for sequence, compiled in done:
            self._compiling.remove(sequence)
            if sequence.ended:
                self.release(sequence)
            else:
                yield sequence, _error_of(compiled)

    def release(self, sequence: Sequence) -> None:
        """A grammar is released only once it is compiled, or the ranks would keep it forever."""
        if sequence.grammar_key is not None and sequence not in self._compiling:
            self._released.append(sequence.grammar_key)

    def take_released(self) -> tuple[str, ...]:
        released, self._released = tuple(self._released), []
        return released


def _error_of(compiled: Future[str | None]) -> str | None:
    try:
        return compiled.result()
    except ReplicaLostError:
        raise
    except Exception as error:
        return f"the grammar could not be prepared: {error!r}"
