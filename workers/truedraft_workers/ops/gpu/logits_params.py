"""Rows' options as one run of 32-bit words, since a GPU cannot follow the host's pointers.

Each row has a header, and after all headers come each row's lists: pairs of a seen token and how
often it was generated, pairs of a token and its bias, and its mask. No list has a token twice.
"""

import ctypes
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from truedraft_workers.ops.operands import LogitsParams

HEADER_WORDS = 11
"""Where the three lists start, where the last ends, top-k, and then `_REALS`."""
_REALS = (
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "temperature",
    "top_p",
    "min_p",
)

_Words = NDArray[np.int32]


def most_words(rows: int, columns: int) -> int:
    return rows * (HEADER_WORDS + 4 * columns + _mask_words(columns))


def as_words(shapings: Sequence[LogitsParams], columns: int) -> _Words:
    headers = np.empty((len(shapings), HEADER_WORDS), np.int32)
    parts, end = [headers.reshape(-1)], headers.size
    for header, shaping in zip(headers, shapings, strict=True):
        mask = _read(shaping, "allowed", _mask_words(columns))
        for place, words in enumerate((_seen(shaping, columns), _biases(shaping, columns), mask)):
            header[place] = end
            parts.append(words)
            end += len(words)
        header[3:5] = end, shaping.top_k
        header[5:].view(np.float32)[:] = [getattr(shaping, name) for name in _REALS]
    return np.concatenate(parts)


def _seen(shaping: LogitsParams, columns: int) -> _Words:
    seen = _read(shaping, "seen", shaping.seen_count)
    known = (seen >= 0) & (seen < columns)
    ids, which = np.unique(seen[known], return_inverse=True)
    generated = np.flatnonzero(known) >= shaping.prompt_count
    counts = np.bincount(which[generated], minlength=len(ids))
    return np.column_stack([ids, counts]).astype(np.int32).reshape(-1)


def _biases(shaping: LogitsParams, columns: int) -> _Words:
    pairs = _read(shaping, "biases", 2 * shaping.bias_count).reshape(-1, 2)
    kept: _Words = pairs[(pairs[:, 0] >= 0) & (pairs[:, 0] < columns)]
    return kept.reshape(-1)


def _read(shaping: LogitsParams, name: str, words: int) -> _Words:
    """The attribute itself would stop at the first zero byte."""
    address = ctypes.c_void_p.from_buffer(shaping, getattr(LogitsParams, name).offset).value
    return np.frombuffer(ctypes.string_at(address, 4 * words) if address else b"", np.int32)


def _mask_words(columns: int) -> int:
    return -(-columns // 32)
