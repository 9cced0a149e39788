"""Matrices that are published as codes and scales: block-scaled FP8 and MXFP4."""

from dataclasses import replace

from truedraft_workers.config.checkpoint import Scales, TensorInfo
from truedraft_workers.loader.weight_files import FP8, MXFP4, Tensors
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.utils.startup import SetupError

_UNIT = 32
"""The kernels take one scale for this many inputs, and at most two for this many outputs."""
MXFP4_BLOCK = (1, _UNIT)
_PACKED_PAIRS = ("I8", "U8")
_SCALE_NAMES = ("weight_scale_inv", "scale", "weight_scale")
_SCALE_DTYPES = {FP8: ("F32", "BF16", "F16", "F8_E8M0", "U8"), MXFP4: ("F8_E8M0", "U8")}
_TABLES = ("embed_tokens", "markov_w1")


def fp8_block(config: Fields) -> tuple[int, int] | None:
    """The outputs and inputs that share a scale. Any other kind of quantization is refused."""
    # MLX writes the second key.
    key = next((key for key in ("quantization_config", "quantization") if key in config), None)
    if key is None:
        return None
    settings = config.section(key)
    method, block = settings.text("quant_method", "").upper(), settings.ids("weight_block_size")
    if method != "FP8":
        raise SetupError(
            f"{method} quantized weights ({key}) are not supported; "
            "use the model's bf16, fp16, fp32 or block-scaled FP8 checkpoint".lstrip()
        )
    if len(block) != 2 or any(size % _UNIT or not size for size in block):
        raise SetupError(
            f"FP8 quantized weights ({key}) need a weight_block_size of two multiples of {_UNIT}"
        )
    for name, usual in (("activation_scheme", "dynamic"), ("fmt", "e4m3")):
        if (found := settings.text(name, usual)) != usual:
            raise SetupError(f"FP8 with {name} {found} ({key}) is not supported, only {usual}")
    return block[0], block[1]


def with_scales(tensors: Tensors, config: Fields) -> Tensors:
    """Makes one tensor of each coded matrix and its scales, in the shape that it stands for."""
    block, joined = fp8_block(config), dict(tensors)
    for name, codes in tensors.items():
        module, _, last = name.rpartition(".")
        if last != "weight" or len(codes.shape) != 2:
            continue
        if codes.dtype == FP8:
            if block is None:
                raise SetupError(
                    f"{codes.stored_as} has dtype {FP8}, "
                    "and config.json gives no quantization_config"
                )
            joined[name] = _join(module, codes, block, joined)
        elif codes.dtype in (*_PACKED_PAIRS, "F4") and block:
            shape = (codes.shape[0], codes.shape[1] * (1 + (codes.dtype in _PACKED_PAIRS)))
            joined[name] = _join(
                module, replace(codes, dtype=MXFP4, shape=shape), MXFP4_BLOCK, joined
            )
    return joined


def blocks_in(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    return tuple(-(-size // unit) for size, unit in zip(shape, block, strict=True))


def _join(module: str, codes: TensorInfo, block: tuple[int, int], tensors: Tensors) -> TensorInfo:
    if module.endswith(_TABLES):
        raise SetupError(
            f"{codes.stored_as} is an embedding in {codes.dtype}, which is not supported"
        )
    names = [name for kind in _SCALE_NAMES if (name := f"{module}.{kind}") in tensors]
    if not names:
        raise SetupError(f"the weights lack the scales of {codes.stored_as}")
    scales = tensors.pop(names[0])
    if scales.dtype not in (dtypes := _SCALE_DTYPES[codes.dtype]):
        raise SetupError(
            f"{scales.stored_as} has dtype {scales.dtype}; only {', '.join(dtypes)} are supported"
        )
    shape = blocks_in(codes.shape, block)
    if scales.shape != shape:
        raise SetupError(
            f"{scales.stored_as} has shape {list(scales.shape)}, but blocks of {list(block)} "
            f"call for {list(shape)}"
        )
    return replace(codes, scales=Scales(scales, block))
