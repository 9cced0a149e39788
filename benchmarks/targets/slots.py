"""Gives llama.cpp a long context without computing it, through the file of a saved slot."""

import struct
from collections.abc import Sequence
from itertools import chain, cycle, islice
from pathlib import Path

import numpy as np

from truedraft_workers.utils.startup import SetupError

_OPENING = struct.pack("<II", 0x67677371, 4)
"""The magic number and the version."""


def stretch(saved: Path, stretched: Path, tokens: Sequence[int], once: int) -> None:
    """Writes a slot that holds `tokens`, by repeating all saved cells but the first `once`."""
    with saved.open("rb") as source, stretched.open("wb") as out:

        def read(layout: str) -> tuple[int, ...]:
            return struct.unpack(layout, source.read(struct.calcsize(layout)))

        def copy(layout: str) -> tuple[int, ...]:
            out.write(struct.pack(layout, *(values := read(layout))))
            return values

        def repeat(rows: int, cell_bytes: int) -> None:
            data = np.frombuffer(source.read(rows * cells * cell_bytes), np.uint8)
            out.write(data.reshape(rows, cells, -1).take(sources, axis=1).data)

        if source.read(len(_OPENING)) != _OPENING:
            raise SetupError("llama.cpp saved its slot in an unknown format")
        source.read(4 * read("<I")[0])  # Its own tokens.
        _, cells = read("<II")  # The first is the number of streams, which is that of the slots.
        source.read(12 * cells)
        sources = list(islice(chain(range(once), cycle(range(once, cells))), len(tokens)))
        out.write(
            _OPENING + struct.pack(f"<I{len(tokens)}iII", len(tokens), *tokens, 1, len(tokens))
        )
        for position in range(len(tokens)):
            out.write(struct.pack("<iIi", position, 1, 0))  # It belongs to one sequence, the first.
        transposed, layers, _, _ = copy("<IIII")
        for _ in range(layers if transposed else 2 * layers):
            repeat(1, copy("<iQ")[1])
        for _ in range(layers if transposed else 0):
            _, value_bytes, width = copy("<iII")
            repeat(width, value_bytes)
