"""How slow start-up work reports to whoever is watching."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with a label, the bytes done and the bytes in all, from any thread."""


def no_progress(label: str, done: int, total: int) -> None:
    """Reports to nobody."""
