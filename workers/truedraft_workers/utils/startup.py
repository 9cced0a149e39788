"""How start-up reports its errors and its progress, and imports large libraries."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class SetupError(Exception):
    """A model, option or machine that cannot be served. The message is one line with the cause."""


class WeightsChangedError(SetupError):
    """A checkpoint's files no longer hold what they held when they were opened."""


Progress = Callable[[str, int, int], None]
"""Called with a label, the bytes done and the bytes in all, from any thread."""


def no_progress(label: str, done: int, total: int) -> None:
    """Reports to nobody."""


@contextmanager
def importing() -> Iterator[None]:
    """Imports make little garbage, and looking for it would take up to a third of their time."""
    gc.disable()
    try:
        yield
    finally:
        # This moves all objects to the oldest generation, which the next collections skip.
        gc.freeze()
        gc.unfreeze()
        gc.enable()
