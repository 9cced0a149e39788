"""Memory for weights and caches: on huge pages, and not resident until it is touched."""

import contextlib
import math
import mmap

import torch

_HUGE_PAGE_BYTES = 2 << 20
_REGION_BYTES = 256 << 20
_ALIGNMENT = 4096
_MAP_NORESERVE = 0x4000


class Arena:
    """Hands out zeroed tensors, one after another. A region lives as long as any of its tensors."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            self._free = _map_region(max(size, _REGION_BYTES))
        taken, self._free = self._free[:size], self._free[-(-size // _ALIGNMENT) * _ALIGNMENT :]
        return taken.view(dtype).view(shape) if size else torch.empty(shape, dtype=dtype)


def _map_region(size: int) -> torch.Tensor:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    region = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, flags=flags)
    # A kernel without huge pages refuses the advice, which costs only speed.
    with contextlib.suppress(OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(region, dtype=torch.uint8)
    return memory[-memory.data_ptr() % _HUGE_PAGE_BYTES :]
