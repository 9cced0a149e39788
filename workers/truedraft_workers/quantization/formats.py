"""The table of weight formats. A new format is one row here, its codec and its kernels.

The loader, the ops and memory planning look a format up, and never branch on its name. The front
door reads this table too, so it must not import torch.

In memory, a matrix is cut into panels of 32 outputs, and a panel into blocks of 32 inputs.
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
    config_name: str = ""
    """What `config.json` calls the format, as its `quant_method` or `expert_dtype`."""
    code_dtypes: tuple[str, ...] = ()
    """If the scales are a tensor of their own, the dtypes that the file may give the codes."""
    scale_dtypes: tuple[str, ...] = ()
    scale_block: tuple[int, int] | None = None
    """The outputs and inputs that share a scale. With None, `weight_block_size` gives them."""


@dataclass(frozen=True)
class WeightFormat:
    name: str
    """Also the member of `_native.Format` that selects the CPU kernel."""
    code_bits: int
    scale_bytes: int
    """The bytes of scales at the start of each packed block."""
    codec_path: str
    """The `Codec` class that packs and dequantizes it, as `module:Class` in this package."""
    gpu_kernel: str
    """The `FORMAT` constant of the Triton kernels."""
    storage: Storage | None = None
    """None for a format that only `--quantize` makes."""
    int8_activations: tuple[Dtype, ...] = ()
    """The values of `--dtype` under which a product quantizes its activations to int8."""
    requantized: bool = True
    """Whether `--quantize` converts such weights, or leaves them as they are."""
    has_row_decoder: bool = True
    """Whether the kernels can read single rows, as an embedding needs."""

    @cached_property
    def codec(self) -> "Codec":
        """Imports torch."""
        codec: Codec = pkgutil.resolve_name(f"{__package__}.{self.codec_path}")()
        return codec

    @property
    def native(self) -> _native.Format:
        return _native.Format[self.name]

    @property
    def is_quantized(self) -> bool:
        return self.scale_bytes > 0

    @property
    def packed_block_bytes(self) -> int:
        return self.scale_bytes + PANEL_COLUMNS * BLOCK_DEPTH * self.code_bits // 8


_ALWAYS = get_args(Dtype)
_TABLE = (
    WeightFormat("bf16", 16, 0, "codecs:Bf16", "float", Storage("BF16", 1, 2)),
    WeightFormat("f16", 16, 0, "codecs:F16", "float", Storage("F16", 1, 2)),
    WeightFormat("f32", 32, 0, "codecs:F32", "float", Storage("F32", 1, 4)),
    WeightFormat("int8", 8, 64, "codecs:Int8", "int8", int8_activations=_ALWAYS),
    WeightFormat("int4", 4, 64, "codecs:Int4", "int4", int8_activations=_ALWAYS),
    WeightFormat(
        "fp8", 8, 16, "codecs:Fp8", "fp8",
        Storage("F8_E4M3", 1, 1, "fp8", ("F8_E4M3",), ("F32", "BF16", "F16", "F8_E8M0", "U8")),
        has_row_decoder=False,
    ),
    WeightFormat(
        "mxfp4", 4, 32, "codecs:Mxfp4", "mxfp4",
        Storage("MXFP4", 2, 1, "fp4", ("I8", "U8", "F4"), ("F8_E8M0", "U8"), (1, 32)),
        int8_activations=("auto",), requantized=False, has_row_decoder=False,
    ),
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


def quantized_bits(tensor: TensorInfo, quantization: Quantization) -> float:
    """The bits to plan for each weight of a tensor under `--quantize`: no fewer than int4 takes."""
    stored = FORMAT_OF_DTYPE.get(tensor.dtype)
    packed = stored if stored and not stored.requantized else FORMATS[quantization]
    block_bytes = max(packed.packed_block_bytes, FORMATS["int4"].packed_block_bytes)
    return 8 * block_bytes / (PANEL_COLUMNS * BLOCK_DEPTH)
