"""Decides which images' embeddings the ranks keep, and which image their tower works on.

A whole tower can take minutes, which would stall every stream and look like a frozen rank. So it
runs a layer in each round. Only keys live here. The embeddings are in the ranks.
"""

from collections import OrderedDict

from truedraft_workers.protocol.image import Image
from truedraft_workers.protocol.plan import TowerStep, image_cache_tokens


class ImageCache:
    def __init__(self) -> None:
        self._tokens: OrderedDict[bytes, int] = OrderedDict()
        """Of each image that the ranks have, from the least recently used."""
        self._room = 0
        self._unfinished = b"", 0

    def __contains__(self, key: object) -> bool:
        return key in self._tokens

    def use(self, key: bytes) -> None:
        self._tokens.move_to_end(key)

    def encode(self, key: bytes, image: Image) -> TowerStep:
        """Goes on with the image, or makes room for it and gives up any other."""
        if key == self._unfinished[0]:
            return TowerStep()
        self._unfinished = key, image.tokens
        self._room = max(self._room, image_cache_tokens(image.tokens))
        evicted, excess = [], sum(self._tokens.values()) + image.tokens - self._room
        while excess > 0:
            oldest, tokens = self._tokens.popitem(last=False)
            evicted.append(oldest)
            excess -= tokens
        return TowerStep(image, key, tuple(evicted))

    def finish(self) -> None:
        (key, tokens), self._unfinished = self._unfinished, (b"", 0)
        self._tokens[key] = tokens
