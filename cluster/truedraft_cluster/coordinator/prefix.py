"""The prefix cache, as one sequence uses it. The pools keep the pages."""

import hashlib
from array import array
from collections.abc import Sequence

from truedraft_workers.plan import PAGE_TOKENS


class Prefix:
    """A page's key is a hash of the salt and of every token up to the page's end."""

    def __init__(self, salt: str, tokens: "array[int]") -> None:
        """`tokens` grows with the sequence."""
        self._tokens = tokens
        self._keys: list[bytes] = []
        # Of a fixed length, so that no salt can spell another salt and some tokens.
        self._hash = hashlib.sha256(hashlib.sha256(salt.encode(errors="surrogatepass")).digest())

    def keys(self, start: int, end: int) -> list[bytes]:
        """Of the pages that the positions from `start` to `end - 1` complete."""
        self._hash_new_pages()
        return self._keys[start // PAGE_TOKENS : end // PAGE_TOKENS]

    def all_keys(self) -> Sequence[bytes]:
        self._hash_new_pages()
        return self._keys

    def _hash_new_pages(self) -> None:
        for page in range(len(self._keys), len(self._tokens) // PAGE_TOKENS):
            self._hash.update(self._tokens[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS])
            self._keys.append(self._hash.digest())
