"""The kinds of state that layers keep from one pass to the next, and the memory that they take.

A store with a `reach` is read only that many positions back, so its old pages can be given back.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

PAGE_TOKENS = 16
"""The tokens in one page of the KV cache."""

TARGET, WINDOW, RECURRENT = "target", "window", "recurrent"
DRAFT, DRAFT_RECURRENT = "draft", "draft recurrent"
"""The names of a replica's pools."""

KvDtype = Literal["auto", "int8"]
"""The choices of `--kv-dtype`."""
KvFormat = Literal["bf16", "f32", "int8"]

ELEMENT_BYTES: dict[KvFormat, int] = {"bf16": 2, "f32": 4, "int8": 1}
_SCALE_BYTES = 4
_SCALED_TOGETHER = 32


@dataclass(frozen=True)
class KvStore:
    """A key and a value for each token and head."""

    heads: int
    head_dim: int
    reach: int | None = None

    @property
    def padded_head_dim(self) -> int:
        return -(-self.head_dim // 16) * 16

    def vector_bytes(self, form: KvFormat) -> int:
        return self.padded_head_dim * ELEMENT_BYTES[form] + _SCALE_BYTES * (form == "int8")


@dataclass(frozen=True)
class RowStore:
    """One vector for each token, which all heads share and every rank holds whole."""

    width: int
    reach: int | None = None
    exact: bool = False
    """Whether it stays in fp32, whatever the cache's format."""


@dataclass(frozen=True)
class EntryStore:
    """One compressed vector for each `every` tokens.

    The entries of a draft tree's side branches are kept in the window pool until one is accepted.
    """

    width: int
    every: int
    reach: int = 0

    @property
    def in_page(self) -> int:
        return -(-PAGE_TOKENS // self.every)


@dataclass(frozen=True)
class StateStore:
    """Recurrent state. Each token overwrites it, so only a snapshot brings back an earlier one."""

    floats: int
    reach: None = None


Store = KvStore | RowStore | EntryStore | StateStore


def row_bytes(width: int, form: KvFormat) -> int:
    group_bytes = _SCALED_TOGETHER * ELEMENT_BYTES[form] + _SCALE_BYTES * (form == "int8")
    return -(-width // _SCALED_TOGETHER) * group_bytes


@dataclass(frozen=True)
class Footprint:
    """The bytes of one page, or one slot, in each kind of pool."""

    page: int = 0
    window_page: int = 0
    state: int = 0

    @staticmethod
    def of(stores: Iterable[Store], form: KvFormat) -> "Footprint":
        page = window_page = state = 0
        for store in stores:
            match store:
                case StateStore():
                    state += 4 * store.floats
                    continue
                case KvStore():
                    token_bytes = 2 * store.heads * store.vector_bytes(form)
                case RowStore():
                    token_bytes = row_bytes(store.width, "f32" if store.exact else form)
                case EntryStore():
                    token_bytes = row_bytes(store.width, form)
                    page += store.in_page * token_bytes
            if store.reach is None:
                page += PAGE_TOKENS * token_bytes
            else:
                window_page += PAGE_TOKENS * token_bytes
        return Footprint(page, window_page, state)
