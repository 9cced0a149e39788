"""What `doctor --verify` finds out about one rank's device."""

import timeit
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from truedraft_workers import exactness
from truedraft_workers.backend import open_backend
from truedraft_workers.batch import rehearsal
from truedraft_workers.errors import SetupError
from truedraft_workers.models.decoder import Decoder
from truedraft_workers.op_checks.run import check_kernel_set, check_ops
from truedraft_workers.op_checks.stand_in import NoiseReader, stand_in
from truedraft_workers.ops import kernel_sets, probes
from truedraft_workers.ops.cpu import CpuOps
from truedraft_workers.ops.gpu.device import open_gpu
from truedraft_workers.ops.gpu.probes import measure_peaks
from truedraft_workers.ops.gpu.survey import is_interpreted
from truedraft_workers.ops.quantizer import Quantizer
from truedraft_workers.runner import Runner
from truedraft_workers.spec import Cores, Dtype, KvDtype, Limits, Quantization, RankSpec

ROWS = (1, 2, 4, 8, 16, 32, 64)

_REPEATS = 5


class Subject(NamedTuple):
    """The fields of a `RankSpec` that choose its kernels."""

    cores: Cores
    isa: str | None
    gpu: int | None
    dtype: Dtype
    kv_dtype: KvDtype
    quantize: Quantization | None


class Trial:
    def __init__(self, subject: Subject) -> None:
        """Loads the stand-in. It never falls back on kernels other than those asked for."""
        if subject.isa == kernel_sets.AMX and (obstacle := kernel_sets.amx_obstacle()):
            raise SetupError(f"AMX cannot be verified: {obstacle}")
        self._subject = subject
        self._interpreted = subject.gpu is not None and is_interpreted()
        self.checkpoint = stand_in(tiny=self._interpreted)
        limits = exactness.with_room_for_probe(Limits(1, 1, 0, 1, 1), max(ROWS))
        backend = open_backend(RankSpec(self.checkpoint, None, limits, **subject._asdict()))
        self.name, ops = next(backend.candidates())
        self.numerics_class = backend.numerics_class(ops.kernel_set)
        quantizer = None
        if subject.quantize:
            quantizer = Quantizer(subject.quantize, subject.cores, kernel_sets.choose(subject.isa))
        self._reader = NoiseReader(self.checkpoint, 0, 1, quantizer=quantizer, move=backend.move)
        self._runner = Runner(ops, Decoder(self._reader), limits)

    @property
    def step_bytes(self) -> int:
        """The weights that a pass reads, which leaves out the embedding table."""
        return self._reader.packed_bytes - self._reader.matrices[0].panels.nbytes

    def check_ops(self) -> Iterator[tuple[str, bool]]:
        ops = self._runner.ops
        if isinstance(ops, CpuOps):
            return check_kernel_set(ops.kernel_set, ops.cores)
        return check_ops(open_gpu(self._subject.gpu or 0))

    def find_fault(self) -> str | None:
        return exactness.find_fault(self._runner, self._reader.matrices)

    def peaks(self) -> tuple[float, float]:
        """Bytes, and floating-point operations, a second."""
        if self._subject.gpu is not None:
            return measure_peaks(open_gpu(self._subject.gpu))
        pins = self._subject.cores.pins
        return probes.measure_bandwidth(pins), probes.measure_peak(pins)

    def pass_seconds(self) -> dict[int, float]:
        """The least for each number of rows. They take turns, so that all meet the same noise."""
        vocab_size = self.checkpoint.config.vocab_size
        passes = [partial(self._runner.run, rehearsal(rows, 0, vocab_size)) for rows in ROWS]
        repeats = 1 if self._interpreted else _REPEATS
        turns = [[timeit.timeit(each, number=1) for each in passes] for _ in range(repeats)]
        return dict(zip(ROWS, map(min, zip(*turns, strict=True)), strict=True))
