"""Triton's interpreter, made to refuse what a GPU would: host memory in a kernel or beside device
memory, `.numpy()` on device memory, and with `traced`, races and reads out of bounds."""

import dataclasses
import threading
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter

from truedraft_workers.distributed.communicator import Nccl
from truedraft_workers.ops.gpu import device

_BUILDER = interpreter.interpreter_builder


class DeviceTensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        if function in (torch.Tensor.numpy, torch.Tensor.__array__):
            raise TypeError("a GPU's tensor cannot become an array")
        if function is torch.Tensor.copy_:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **options or {})
        for each in (*arguments, *(options or {}).values()):
            for part in each if isinstance(each, list | tuple) else [each]:
                if isinstance(part, np.ndarray) or (type(part) is torch.Tensor and part.dim()):
                    raise TypeError(f"{function.__name__} mixes the host's memory with a GPU's")
        return super().__torch_function__(function, types, arguments, options)


class Simulator(device.Interpreter):
    def __init__(self):
        super().__init__()
        self.traces = False
        self.variants = set()
        """What a GPU would have compiled."""
        self.allocated_bytes = self.fetched_bytes = self.captures = 0

    def empty(self, shape, dtype):
        """All NaN or -1, so that reading it shows."""
        tensor = super().empty(shape, dtype)
        tensor.flatten().view(torch.uint8).fill_(255)
        self.allocated_bytes += tensor.nbytes
        return tensor.as_subclass(DeviceTensor)

    def zeros(self, shape, dtype):
        tensor = super().zeros(shape, dtype)
        self.allocated_bytes += tensor.nbytes
        return tensor.as_subclass(DeviceTensor)

    def holds(self, tensor):
        return isinstance(tensor, DeviceTensor)

    def fetch(self, array):
        self.fetched_bytes += array.nbytes
        return super().fetch(array)

    def capture(self, steps):
        self.captures += 1
        return super().capture(steps)

    def launch(self, kernel, grid, arguments, constants):
        self.check(kernel, arguments)
        assert max(grid[1:]) <= 65535, "CUDA allows no more programs on these axes"
        kinds = tuple(getattr(each, "dtype", type(each)) for each in arguments)
        self.variants.add((kernel.function.__name__, kinds, tuple(constants.items())))
        plain = [_plain(each) for each in arguments]
        step = super().launch(kernel, grid, plain, constants)
        if not self.traces:
            return step

        def traced_step():
            with _traced(kernel.function.__name__, plain):
                step()

        return traced_step


class ThreadGroup(Nccl):
    """For ranks that are threads, since a process has only one default group."""

    _groups = {}  # noqa: RUF012

    def __init__(self, _, group, index):
        self.index, self.size = index, group.size
        fresh = threading.Barrier(group.size, timeout=300), [None] * group.size
        self._barrier, self._sent = self._groups.setdefault(group.rendezvous_path, fresh)

    def gather(self, received, sent):
        assert received.is_contiguous() and len(received) == self.size * len(sent)
        self._sent[self.index] = sent
        self._barrier.wait()
        received.copy_(torch.cat(self._sent))
        self._barrier.wait()

    def close(self):
        self._barrier.abort()


def install():
    mock.patch.object(device, "Interpreter", Simulator).start()
    mock.patch("truedraft_workers.executor.backend.Nccl", ThreadGroup).start()
    # Most of the interpreter's time goes to checks that only a debug build reads, and to patching
    # the language again for every call of a helper.
    _BUILDER.options = dataclasses.replace(_BUILDER.options, sanitize_overflow=False)
    patch_language, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if (module := function.__module__.partition(".")[0]) not in patched:
            patched.add(module)
            patch_language(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once


def _plain(value):
    return value.as_subclass(torch.Tensor) if isinstance(value, DeviceTensor) else value


@contextmanager
def _traced(name, arguments):
    """Programs run in any order, and so do a program's threads from one barrier to the next."""
    tensors = [each for each in arguments if isinstance(each, torch.Tensor) and each.numel()]
    starts = np.array([each.data_ptr() for each in tensors], np.uint64)
    ends = starts + np.array([_span(each) for each in tensors], np.uint64)
    accesses, programs, barriers = [], {}, [0]
    load, store = _BUILDER.create_masked_load, _BUILDER.create_masked_store

    def note(pointers, mask, writes):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        inside = (addresses[:, None] >= starts) & (addresses[:, None] < ends)
        assert inside.any(axis=1).all(), f"{name} goes outside its operands"
        program = programs.setdefault(_BUILDER.grid_idx, len(programs))
        accesses.append(
            (addresses if writes else np.unique(addresses), program, barriers[0], writes)
        )

    def noted_load(pointers, mask, *others):
        note(pointers, mask, False)
        return load(pointers, mask, *others)

    def noted_store(pointers, values, mask, *others):
        note(pointers, mask, True)
        return store(pointers, values, mask, *others)

    def barrier():
        barriers[0] += 1

    hooks = {"create_masked_load": noted_load, "create_masked_store": noted_store}
    with mock.patch.multiple(_BUILDER, create_barrier=barrier, **hooks):
        yield
    _find_races(name, accesses)


def _find_races(name, accesses):
    addresses, *facts = zip(*accesses, strict=True)
    programs, phases, writes = (np.repeat(fact, [*map(len, addresses)]) for fact in facts)
    addresses = np.concatenate(addresses)
    written = np.flatnonzero(np.isin(addresses, addresses[writes]))
    order = written[np.lexsort((phases[written], addresses[written]))]
    earlier, later = order[:-1], order[1:]
    same = addresses[earlier] == addresses[later]
    assert not (same & (programs[earlier] != programs[later])).any(), f"programs of {name} race"
    unordered = same & (phases[earlier] == phases[later]) & (writes[earlier] | writes[later])
    assert not unordered.any(), f"threads of {name} race"


def _span(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()
