"""Tells the operator, once for each name, what clients send and the server has no use for."""

import logging
import re
from collections.abc import Iterable

MAX_LOGGED_NAMES = 256
# A client chooses the names. One that no program would use may be somebody's text.
_IDENTIFIER = re.compile(r"[A-Za-z_$][\w$.-]{0,79}", re.ASCII)

logger = logging.getLogger(__name__)
_logged: set[str] = set()


def log_ignored(names: Iterable[str]) -> None:
    for name in names:
        if len(_logged) >= MAX_LOGGED_NAMES:
            return
        shown = name if _IDENTIFIER.fullmatch(name) else "(not an identifier)"
        if shown not in _logged:
            _logged.add(shown)
            logger.warning("ignoring the request field %s", shown)
