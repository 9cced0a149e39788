"""Keeps the embeddings of recent images, so that a tower runs once for all the chunks of a prompt.

It is only a cache: every step brings its image's pixels. All ranks see the same steps, so they all
run the tower together.
"""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from truedraft_workers.protocol.image import Image
from truedraft_workers.protocol.plan import image_cache_tokens


class ImageCache:
    def __init__(self, encode: Callable[[Image], Any], most_tokens: int) -> None:
        self._encode = encode
        self._room = image_cache_tokens(most_tokens)
        self._embeddings: OrderedDict[bytes, Any] = OrderedDict()
        self._seconds: list[float] = []

    def embeddings(self, image: Image, key: bytes) -> Any:
        if key not in self._embeddings:
            while self._room < image.tokens:
                self._room += len(self._embeddings.popitem(last=False)[1])
            started = time.perf_counter()
            self._embeddings[key] = self._encode(image)
            self._seconds.append(time.perf_counter() - started)
            self._room -= image.tokens
        self._embeddings.move_to_end(key)
        return self._embeddings[key]

    def take_seconds(self) -> tuple[float, ...]:
        """Of each run of the tower since the last call."""
        seconds, self._seconds = tuple(self._seconds), []
        return seconds
