"""Joins the tensors in which a checkpoint stores a quantized matrix, and chooses its format."""

import math
import re
from dataclasses import replace

from truedraft_workers.config.checkpoint import Scales, TensorInfo, Tensors
from truedraft_workers.config.sharding import Shapes
from truedraft_workers.loader.quantization_config import (
    WHOLE,
    QuantizationConfig,
    Scheme,
    parse_quantization,
)
from truedraft_workers.loader.weight_files import read_pieces, stored_bytes
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.quantization.formats import (
    FLOAT_DTYPES,
    FORMAT_OF_DTYPE,
    STORAGES,
    blocks_in,
    size_in_file,
)
from truedraft_workers.utils.startup import SetupError

_CODE_NAMES = ("weight", "weight_packed", "qweight")
_SCALE_NAMES = ("weight_scale_inv", "scale", "weight_scale", "scales")
_EMBEDDINGS = ("embed_tokens", "embed_tokens_per_layer", "markov_w1")
_FOR_ACTIVATIONS = re.compile(
    r"\.(input|output|activation|q|k|v|kv|prob)_(scale|scale_ub|global_scale|zero_point)$"
)
_SELDOM_QUANTIZED = re.compile(r"(\.gate|_gate|\.fn|embed_tokens|\.shard_\d+)$")
_MXFP4 = Scheme(4, (1, 32), is_float=True)
_TRANSPOSED = ("awq", "gptq", "gptq_words", "gptq_v2", "gptq_symmetric")


def join_scales(tensors: Tensors, config: Fields) -> Tensors:
    """Gives each quantized matrix its scales, and the shape of the weights that it stands for."""
    quantization = parse_quantization(config)
    if quantization is None:
        for name, codes in tensors.items():
            if codes.dtype == "F8_E4M3" or name.endswith((".qweight", ".weight_packed")):
                raise SetupError(
                    f"{codes.stored_as} has dtype {codes.dtype}, "
                    "and config.json gives no quantization_config"
                )
        return tensors
    joined = {name: each for name, each in tensors.items() if not _FOR_ACTIVATIONS.search(name)}
    for name, codes in tensors.items():
        module, _, last = name.rpartition(".")
        is_float = last == "weight" and codes.dtype in FLOAT_DTYPES
        if last in _CODE_NAMES and len(codes.shape) == 2 and not is_float:
            if ".ngram_embedding.shard_" in name:
                scale = f"{module.rpartition('.')[0]}.weight_scale"
                joined[name] = _ngram_part(codes, tensors.get(scale))
                joined.pop(scale, None)
                continue
            del joined[name]
            if other := joined.get(f"{module}.weight"):
                raise SetupError(f"{other.stored_as} and {codes.stored_as} are the same weights")
            joined[f"{module}.weight"] = _Module(joined, module, codes).join(quantization)
    return joined


def _ngram_part(codes: TensorInfo, scale: TensorInfo | None) -> TensorInfo:
    """The parts of Qwen4's table share one scale, whatever scheme the config gives."""
    if codes.dtype != "F8_E4M3" or scale is None:
        raise SetupError(
            f"a quantized table of n-grams ({codes.stored_as}) must be FP8 with one weight_scale"
        )
    scale = _checked(scale, STORAGES["F8_CHANNEL"].scale_dtypes, (1, 1))
    block = _block_in(codes.shape, Scheme(8, (WHOLE, WHOLE), is_float=True))
    return replace(codes, dtype="F8_CHANNEL", scales=Scales(scale, block))


def without_zero_biases(tensors: Tensors, expected: Shapes) -> Tensors:
    """AutoGPTQ gives a bias to every layer that it quantizes, whatever the model has."""

    def is_spare(name: str) -> bool:
        weight = tensors.get(name.removesuffix("bias") + "weight")
        if name in expected or not (weight and weight.scales and weight.scales.packing):
            return False
        return not any(piece.strip(b"\0") for piece in read_pieces(tensors[name]))

    return {name: each for name, each in tensors.items() if not is_spare(name)}


def as_quantized(tensors: Tensors, config: Fields) -> Tensors:
    """What the checkpoint most likely holds in place of float tensors, going by its config."""
    quantization = parse_quantization(config)
    if quantization is None:
        return tensors
    fp4_experts = quantization.method == "fp8" and config.text("expert_dtype", "") == "fp4"
    in_half = (config.values.get("dtype") or config.values.get("torch_dtype")) == "float16"

    def guess(name: str, tensor: TensorInfo) -> TensorInfo:
        module, _, last = name.rpartition(".")
        if len(tensor.shape) != 2 or last != "weight" or module in quantization.skipped:
            return tensor
        is_linear = quantization.has_head if module == "lm_head" else "layers." in module
        is_linear = is_linear and not _SELDOM_QUANTIZED.search(module)
        fits = (
            s for s in quantization.schemes if (module in s.targets if s.targets else is_linear)
        )
        scheme = _MXFP4 if fp4_experts and ".experts." in name else next(fits, None)
        if scheme is None:
            return tensor
        block = _block_in(tensor.shape, scheme)
        half = "F16" if in_half or scheme.packing in _TRANSPOSED else tensor.dtype
        dtype = _dtype_of(scheme, tensor.shape[1], half)
        shape = blocks_in(tensor.shape, block)
        stored = TensorInfo(tensor.file, STORAGES[dtype].scale_dtypes[0], shape)
        scales = Scales(stored if scheme.is_float else replace(stored, dtype=half), block)
        if not scheme.symmetric or scheme.packing in _TRANSPOSED:
            zeros = TensorInfo(tensor.file, "U8", (math.prod(shape) * scheme.bits // 8,))
            scales = replace(scales, zeros=zeros)
        if scheme.reordered or quantization.method == "gptq":
            scales = replace(scales, groups=TensorInfo(tensor.file, "I32", tensor.shape[1:]))
        return replace(tensor, dtype=dtype, scales=scales)

    return {name: guess(name, tensor) for name, tensor in tensors.items()}


class _Module:
    """Takes the tensors that belong to one matrix out of a checkpoint's."""

    def __init__(self, tensors: Tensors, name: str, codes: TensorInfo) -> None:
        self._tensors, self._name, self._codes = tensors, name, codes

    def join(self, quantization: QuantizationConfig) -> TensorInfo:
        codes, scales = self._codes, self._require("scales", *_SCALE_NAMES)
        zeros = self._take("qzeros", "weight_zero_point")
        groups = self._take("g_idx", "weight_g_idx")
        scheme = self._scheme(quantization, scales, zeros)
        shape = self._shape(scheme)
        block = _block_in(shape, scheme)
        if zeros is None and (not scheme.symmetric or scheme.packing in _TRANSPOSED):
            raise SetupError(f"the weights lack the zero points of {codes.stored_as}")
        if groups is None and scheme.reordered and block[1] < shape[1]:
            raise SetupError(f"the weights lack the g_idx of {codes.stored_as}")
        if scheme.is_float and (extra := zeros or groups):
            raise SetupError(f"config.json does not account for {extra.stored_as} in the weights")

        packing = scheme.packing
        if packing in _TRANSPOSED and scheme.symmetric:
            packing = "gptq_symmetric"
        elif zeros:
            scheme = replace(scheme, symmetric=False)
        dtype = _dtype_of(scheme, shape[1], scales.dtype)
        if self._name.endswith(_EMBEDDINGS) and not FORMAT_OF_DTYPE[dtype].has_row_decoder:
            raise SetupError(
                f"{codes.stored_as} is an embedding in {dtype}, which is not supported"
            )
        counts = _scale_shape(shape, scheme)
        scales = _checked(scales, STORAGES[dtype].scale_dtypes, counts)
        if zeros and zeros.dtype == "I8" and packing not in _TRANSPOSED:
            zeros = _checked(zeros, ("I8",), counts)
        elif zeros:
            words = -(-shape[0] * scheme.bits // 32)
            packed = (counts[0], words) if packing in _TRANSPOSED else (words, counts[1])
            zeros = _checked(zeros, ("I32",), packed)
        groups = groups and _checked(groups, ("I32", "I64"), shape[1:])
        factor = None
        if dtype == "NVFP4":
            name = "weight_global_scale" if packing == "divided" else "weight_scale_2"
            factor = _checked(self._require(name, name), FLOAT_DTYPES, (1, 1))
        parts = Scales(scales, block, packing, zeros, groups, factor)
        return replace(codes, dtype=dtype, shape=shape, scales=parts)

    def _scheme(
        self, quantization: QuantizationConfig, scales: TensorInfo, zeros: TensorInfo | None
    ) -> Scheme:
        """Tells the config's schemes apart by the dtypes and shapes that they would give."""
        codes, declared = self._codes, self._take("weight_shape")
        # DeepSeek-V4 has MXFP4 experts beside FP8.
        schemes = (*quantization.schemes, *([_MXFP4] if quantization.method == "fp8" else []))
        possible = [each for each in schemes if codes.dtype in _code_dtypes(each)]
        if not possible:
            raise SetupError(
                f"{codes.stored_as} has dtype {codes.dtype}, which quantization_config rules out"
            )
        if len({each.bits for each in possible}) > 1 and (bits := self._bits(declared, zeros)):
            possible = [each for each in possible if each.bits == bits] or possible
        fitting = [s for s in possible if _is_like(scales, _scale_shape(self._shape(s), s))]
        if len({(each.bits, _block_in(self._shape(each), each)) for each in fitting}) > 1:
            raise SetupError(f"quantization_config has several schemes that fit {codes.stored_as}")
        # Among schemes that look alike, the stored zero points and group indices decide.
        symmetric = (
            all(s.symmetric for s in fitting) if zeros else any(s.symmetric for s in fitting)
        )
        if not fitting:
            return possible[0]
        return replace(fitting[0], symmetric=symmetric, reordered=all(s.reordered for s in fitting))

    def _bits(self, declared: TensorInfo | None, zeros: TensorInfo | None) -> int | None:
        words = self._codes.shape[1]
        if declared and declared.shape == (2,) and declared.dtype in ("I32", "I64"):
            both = b"".join(read_pieces(declared))
            depth = int.from_bytes(both[stored_bytes(declared) // 2 :], "little")
            return 32 * words // max(depth, 1)
        # In GPTQ, the zero points are packed by output and the codes are not.
        return 32 * zeros.shape[1] // max(words, 1) if zeros and len(zeros.shape) == 2 else None

    def _shape(self, scheme: Scheme) -> tuple[int, int]:
        rows, columns = self._codes.shape
        if scheme.packing in _TRANSPOSED:
            each = 32 // scheme.bits
            return (columns * each, rows) if scheme.packing == "awq" else (columns, rows * each)
        # Two rows are counted, since a row of 4-bit codes may end in the middle of a byte.
        return rows, size_in_file(self._codes.dtype, (2, columns)) * 4 // scheme.bits

    def _take(self, *kinds: str) -> TensorInfo | None:
        names = [name for kind in kinds if (name := f"{self._name}.{kind}") in self._tensors]
        return self._tensors.pop(names[0]) if names else None

    def _require(self, what: str, *kinds: str) -> TensorInfo:
        if tensor := self._take(*kinds):
            return tensor
        raise SetupError(f"the weights lack the {what} of {self._codes.stored_as}")


def _code_dtypes(scheme: Scheme) -> tuple[str, ...]:
    if scheme.is_float:
        return ("F8_E4M3",) if scheme.bits == 8 else ("I8", "U8", "F4")
    return ("I8",) if scheme.packing == "signed" else ("I32",)


def _dtype_of(scheme: Scheme, depth: int, scale_dtype: str) -> str:
    """Of the formats that can hold the matrix, the one that takes the least memory."""
    outputs, inputs = scheme.block
    if scheme.is_float and scheme.bits == 4:
        return "NVFP4" if inputs == 16 else "MXFP4"
    if scheme.is_float:
        return "F8_E4M3" if outputs > 1 else "F8_CHANNEL"
    if inputs % 128 == 0 or inputs >= depth:
        return f"INT{scheme.bits}_G128"
    is_short = scheme.symmetric and scale_dtype in ("BF16", "F16")
    return f"INT{scheme.bits}_{scale_dtype if is_short else 'G32'}"


def _block_in(shape: tuple[int, ...], scheme: Scheme) -> tuple[int, int]:
    outputs, inputs = scheme.block
    if outputs > 1:
        return scheme.block
    depth = shape[1] if inputs == WHOLE else min(inputs, shape[1])
    return max(outputs or shape[0], 1), max(depth, 1)


def _scale_shape(shape: tuple[int, ...], scheme: Scheme) -> tuple[int, ...]:
    counts = blocks_in(shape, _block_in(shape, scheme))
    return counts[::-1] if scheme.packing in _TRANSPOSED else counts


def _is_like(tensor: TensorInfo, shape: tuple[int, ...]) -> bool:
    """Tools differ in whether they write a dimension of one."""
    return [size for size in tensor.shape if size != 1] == [size for size in shape if size != 1]


def _checked(tensor: TensorInfo, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> TensorInfo:
    if tensor.dtype not in dtypes:
        raise SetupError(
            f"{tensor.stored_as} has dtype {tensor.dtype}; only {', '.join(dtypes)} are supported"
        )
    if not _is_like(tensor, shape):
        raise SetupError(
            f"{tensor.stored_as} has shape {list(tensor.shape)}, "
            f"but quantization_config calls for {list(shape)}"
        )
    return replace(tensor, shape=shape)
