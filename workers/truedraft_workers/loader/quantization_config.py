"""Reads a checkpoint's `quantization_config`, and joins each quantized matrix with its scales."""

from dataclasses import replace

from truedraft_workers.config.checkpoint import Scales, TensorInfo, Tensors
from truedraft_workers.config.sharding import BLOCK_DEPTH
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.quantization.formats import (
    FORMAT_OF_DTYPE,
    STORAGES,
    Storage,
    blocks_in,
    size_in_file,
)
from truedraft_workers.utils.startup import SetupError

_BY_CONFIG_NAME = {each.config_name: each for each in STORAGES.values() if each.config_name}
_BY_CODE_DTYPE = {dtype: each for each in STORAGES.values() for dtype in each.code_dtypes}
_SCALE_NAMES = ("weight_scale_inv", "scale", "weight_scale")
_EMBEDDINGS = ("embed_tokens", "markov_w1")


def parse_quantization(config: Fields) -> tuple[Storage, tuple[int, int]] | None:
    """The `quant_method`, and the outputs and inputs that share a scale. Refuses other methods."""
    # MLX writes the second key.
    key = next((key for key in ("quantization_config", "quantization") if key in config), None)
    if key is None:
        return None
    settings = config.section(key)
    method, block = settings.text("quant_method", "").upper(), settings.ids("weight_block_size")
    storage = _BY_CONFIG_NAME.get(method.lower())
    if storage is None or storage.scale_block:  # A format with a fixed block is only for experts.
        raise SetupError(
            f"{method} quantized weights ({key}) are not supported; "
            "use the model's bf16, fp16, fp32 or block-scaled FP8 checkpoint".lstrip()
        )
    # For each packed block, the kernels take one scale along the inputs and two along the outputs.
    if len(block) != 2 or any(size % BLOCK_DEPTH or not size for size in block):
        raise SetupError(
            f"{method} quantized weights ({key}) need a weight_block_size of two multiples "
            f"of {BLOCK_DEPTH}"
        )
    for name, only in (("activation_scheme", "dynamic"), ("fmt", "e4m3")):
        if (found := settings.text(name, only)) != only:
            raise SetupError(f"{method} with {name} {found} ({key}) is not supported, only {only}")
    return storage, (block[0], block[1])


def join_scales(tensors: Tensors, config: Fields) -> Tensors:
    """Gives each quantized matrix its scales, and the shape of the weights that it stands for."""
    quantization, joined = parse_quantization(config), dict(tensors)
    for name, codes in tensors.items():
        module, _, last = name.rpartition(".")
        storage = _BY_CODE_DTYPE.get(codes.dtype)
        if storage is None or last != "weight" or len(codes.shape) != 2:
            continue
        if quantization:
            # Two rows are counted, since a row of 4-bit codes may end in the middle of a byte.
            two_rows = size_in_file(codes.dtype, (2, codes.shape[1]))
            depth = two_rows * storage.block_size // (2 * storage.block_bytes)
            codes = replace(codes, dtype=storage.dtype, shape=(codes.shape[0], depth))
            scales = _take_scales(joined, module, codes, storage.scale_block or quantization[1])
            joined[name] = replace(codes, scales=scales)
        elif codes.dtype == storage.dtype:
            raise SetupError(
                f"{codes.stored_as} has dtype {codes.dtype}, "
                "and config.json gives no quantization_config"
            )
    return joined


def as_quantized(name: str, tensor: TensorInfo, config: Fields) -> TensorInfo:
    """What the checkpoint most likely holds in place of a float tensor, going by its config."""
    quantization = parse_quantization(config)
    if quantization is None or len(tensor.shape) != 2 or "layers." not in name:
        return tensor
    storage, block = quantization
    if ".experts." in name:
        storage = _BY_CONFIG_NAME.get(config.text("expert_dtype", ""), storage)
    block = storage.scale_block or block
    scales = TensorInfo(tensor.file, storage.scale_dtypes[0], blocks_in(tensor.shape, block))
    return replace(tensor, dtype=storage.dtype, scales=Scales(scales, block))


def _take_scales(
    tensors: Tensors, module: str, codes: TensorInfo, block: tuple[int, int]
) -> Scales:
    if module.endswith(_EMBEDDINGS) and not FORMAT_OF_DTYPE[codes.dtype].has_row_decoder:
        raise SetupError(
            f"{codes.stored_as} is an embedding in {codes.dtype}, which is not supported"
        )
    names = [name for kind in _SCALE_NAMES if (name := f"{module}.{kind}") in tensors]
    if not names:
        raise SetupError(f"the weights lack the scales of {codes.stored_as}")
    scales = tensors.pop(names[0])
    if scales.dtype not in (dtypes := STORAGES[codes.dtype].scale_dtypes):
        raise SetupError(
            f"{scales.stored_as} has dtype {scales.dtype}; only {', '.join(dtypes)} are supported"
        )
    if scales.shape != (shape := blocks_in(codes.shape, block)):
        raise SetupError(
            f"{scales.stored_as} has shape {list(scales.shape)}, but blocks of {list(block)} "
            f"call for {list(shape)}"
        )
    return Scales(scales, block)
