"""Runs the vision tower a layer in each round, and keeps the embeddings of recent images.

A whole tower can take minutes, which would stall every stream and look like a frozen rank. This is
only a cache: each step brings its image's pixels. All ranks see the same steps, so they all run
the tower together.
"""

from collections import OrderedDict
from collections.abc import Callable, Generator
from typing import Any

from truedraft_workers.protocol.image import Image
from truedraft_workers.protocol.plan import image_cache_tokens

Encoding = Generator[None, None, Any]
"""Yields after each layer, and returns the image's embeddings."""


class ImageCache:
    def __init__(self, start: Callable[[Image], Encoding], most_tokens: int) -> None:
        self._start = start
        self._room = image_cache_tokens(most_tokens)
        self.embeddings: OrderedDict[bytes, Any] = OrderedDict()
        self._unfinished: dict[bytes, Encoding] = {}
        """At most one. The oldest prompt goes first, so no other would be taken up again soon."""

    def is_ready(self, key: bytes) -> bool:
        if found := key in self.embeddings:
            self.embeddings.move_to_end(key)
        return found

    def advance(self, image: Image, key: bytes) -> None:
        if key not in self._unfinished:
            self._unfinished = {key: self._start(image)}
        try:
            next(self._unfinished[key])
        except StopIteration as finished:
            self._unfinished = {}
            self.embeddings[key] = finished.value
            self._room -= image.tokens
            while self._room < 0:
                self._room += len(self.embeddings.popitem(last=False)[1])
