"""How start-up reports its errors and its progress."""

from collections.abc import Callable


class SetupError(Exception):
    """A model, option or machine that cannot be served. The message is one line with the cause."""


class WeightsChangedError(SetupError):
    """A checkpoint's files no longer hold what they held when they were opened."""


Progress = Callable[[str, int, int], None]
"""Called with a label, the bytes done and the bytes in all, from any thread."""


def no_progress(label: str, done: int, total: int) -> None:
    """Reports to nobody."""
