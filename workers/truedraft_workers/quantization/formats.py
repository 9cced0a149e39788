"""The table of weight formats. A new format is one row here, its codec, and its layout.

The loader, the ops and memory planning look a format up, and never branch on its name. The front
door reads this table too, so it must not import torch.

In memory, a matrix is cut into panels of 32 outputs, and a panel into blocks of 32 inputs. The
layouts of quantized panels are the rows of `workers/csrc/ops/formats.h`.
"""

import math
import pkgutil
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, get_args

from truedraft_workers import _native
from truedraft_workers.config.checkpoint import TensorInfo
from truedraft_workers.config.model import Dtype, Quantization
from truedraft_workers.config.sharding import BLOCK_DEPTH, PANEL_COLUMNS

if TYPE_CHECKING:
    from truedraft_workers.quantization.codecs import Codec


@dataclass(frozen=True)
class Storage:
    """How a checkpoint holds a format: each `block_size` weights of a row take `block_bytes`."""

    dtype: str
    """The `TensorInfo.dtype` of such a matrix. Fingerprints include it."""
    block_size: int
    block_bytes: int
    scale_dtypes: tuple[str, ...] = ()
    """If the scales are a tensor of their own, the dtypes that the file may give them."""


@dataclass(frozen=True)
class WeightFormat:
    name: str
    codec_path: str
    """The `Codec` class that packs and dequantizes it, as `module:Class` in this package."""
    storage: Storage | None = None
    """None for a format that only `--quantize` makes."""
    layout: str = ""
    """The member of `_native.Format` that selects the kernels, if it is not called `name`."""
    block_bytes: int = 0
    """The size of a packed block, for a layout without a `coding`."""

    @cached_property
    def codec(self) -> "Codec":
        """Imports torch."""
        kind: type[Codec] = pkgutil.resolve_name(f"{__package__}.{self.codec_path}")
        return kind(self.name, self.native)

    @property
    def native(self) -> _native.Format:
        return _native.Format[self.layout or self.name]

    @cached_property
    def coding(self) -> _native.Coding | None:
        """The layout of codes and scales. Floats and block-scaled FP8 have none."""
        return _native.coding(self.native)

    @property
    def is_quantized(self) -> bool:
        return bool(self.coding or (self.storage and self.storage.scale_dtypes))

    @property
    def has_row_decoder(self) -> bool:
        """Whether the kernels can read single rows, as an embedding needs."""
        return bool(self.coding) or not self.is_quantized

    @property
    def int8_activations(self) -> tuple[Dtype, ...]:
        """The values of `--dtype` under which a product quantizes its activations to int8."""
        if not self.coding or self.coding.levels == "floating":
            return ()
        return ("auto",) if self.storage else get_args(Dtype)

    def under(self, quantization: Quantization | None) -> "WeightFormat":
        """What `--quantize` makes of it. Integer codes that are as short already are kept."""
        wanted = FORMATS[quantization] if quantization else self
        if self.int8_activations and self.coding and wanted.coding:
            return wanted if wanted.coding.bits < self.coding.bits else self
        return wanted

    def panel_bytes(self, depth: int) -> int:
        blocks = -(-depth // BLOCK_DEPTH)
        return self.coding.panel_bytes(blocks) if self.coding else blocks * self.block_bytes


def _ggml(name: str, block_size: int, block_bytes: int, layout: str = "") -> WeightFormat:
    return WeightFormat(name, "ggml:Ggml", Storage(name.upper(), block_size, block_bytes), layout)


def _integers(bits: int, kind: str, layout: str = "") -> WeightFormat:
    """A kind is the size of a group with a zero point, or the dtype of a scale for 32 without."""
    name = f"int{bits}_{kind}"
    storage = Storage(name.upper(), 8 // bits, 1, _FLOAT_SCALES)
    return WeightFormat(name, "scaled:Integers", storage, layout)


_FLOAT_SCALES = ("F32", "BF16", "F16")
_POWER_SCALES = ("F8_E8M0", "U8")
_BLOCK_WEIGHTS = PANEL_COLUMNS * BLOCK_DEPTH
_TABLE = (
    WeightFormat("bf16", "codecs:Bf16", Storage("BF16", 1, 2), block_bytes=2 * _BLOCK_WEIGHTS),
    WeightFormat("f16", "codecs:F16", Storage("F16", 1, 2), block_bytes=2 * _BLOCK_WEIGHTS),
    WeightFormat("f32", "codecs:F32", Storage("F32", 1, 4), block_bytes=4 * _BLOCK_WEIGHTS),
    WeightFormat("int8", "coded:Coded"),
    WeightFormat("int4", "coded:Coded"),
    WeightFormat(
        "fp8", "codecs:Fp8",
        Storage("F8_E4M3", 1, 1, (*_FLOAT_SCALES, *_POWER_SCALES)),
        block_bytes=16 + _BLOCK_WEIGHTS,
    ),
    WeightFormat("mxfp4", "coded:Mxfp4", Storage("MXFP4", 2, 1, _POWER_SCALES)),
    _ggml("q4_0", 32, 18),
    _ggml("q4_1", 32, 20),
    _ggml("q5_0", 32, 22),
    _ggml("q5_1", 32, 24),
    _ggml("q8_0", 32, 34),
    _ggml("q2_k", 256, 84),
    _ggml("q3_k", 256, 110),
    _ggml("q4_k", 256, 144),
    _ggml("q5_k", 256, 176),
    _ggml("q6_k", 256, 210),
    _ggml("iq4_nl", 32, 18),
    _ggml("iq4_xs", 256, 136),
    _ggml("ggml_mxfp4", 32, 17, "mxfp4"),
    _ggml("ggml_nvfp4", 64, 36, "nvfp4"),
    _ggml("iq1_s", 256, 50, "iq1"),
    _ggml("iq1_m", 256, 56, "iq1"),
    _ggml("iq2_xxs", 256, 66),
    _ggml("iq2_xs", 256, 74, "iq2"),
    _ggml("iq2_s", 256, 82, "iq2"),
    _ggml("iq3_xxs", 256, 98),
    _ggml("iq3_s", 256, 110),
    WeightFormat("fp8_channel", "scaled:Fp8Channel", Storage("F8_CHANNEL", 1, 1, _FLOAT_SCALES)),
    WeightFormat("nvfp4", "scaled:Nvfp4", Storage("NVFP4", 2, 1, ("F8_E4M3",))),
    _integers(4, "g128"),
    _integers(4, "g32"),
    _integers(4, "bf16", "int4"),
    _integers(4, "f16", "q4_0"),
    _integers(8, "g128"),
    _integers(8, "g32"),
    _integers(8, "bf16", "int8"),
    _integers(8, "f16", "q8_0"),
)  # fmt: skip

FORMATS = {each.name: each for each in _TABLE}
FORMAT_OF_DTYPE = {each.storage.dtype: each for each in _TABLE if each.storage}
STORAGES = {each.storage.dtype: each.storage for each in _TABLE if each.storage}
FLOAT_DTYPES = tuple(dtype for dtype, each in FORMAT_OF_DTYPE.items() if not each.is_quantized)

_OTHER_DTYPE_BITS = {"I64": 64, "I32": 32, "F4": 4}


def size_in_file(dtype: str, shape: tuple[int, ...]) -> int:
    """The bytes of a tensor in a checkpoint, without those of any separate scales."""
    if storage := STORAGES.get(dtype):
        return math.prod(shape) * storage.block_bytes // storage.block_size
    return math.prod(shape) * _OTHER_DTYPE_BITS.get(dtype, 8) // 8


def blocks_in(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    """The shape of a matrix's scales, if each `block` of outputs and inputs shares one."""
    return tuple(-(-size // unit) for size, unit in zip(shape, block, strict=True))


def size_in_memory(tensor: TensorInfo, quantization: Quantization | None = None) -> int:
    """The bytes of a packed tensor with its scales, under `--quantize` if that is given."""
    stored = FORMAT_OF_DTYPE.get(tensor.dtype)
    packed = stored.under(quantization) if stored and len(tensor.shape) == 2 else None
    if not packed or not packed.is_quantized:
        return size_in_file(tensor.dtype, tensor.shape)
    return tensor.shape[0] * packed.panel_bytes(tensor.shape[1]) // PANEL_COLUMNS
