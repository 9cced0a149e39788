"""Reads a checkpoint's `quantization_config`, and refuses what the kernels cannot hold.

Weights keep their values. Activations and the KV cache are rounded as our own options say, so the
settings for those two are not read.
"""

import fnmatch
import re
import reprlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from truedraft_workers.config.checkpoint import Packing
from truedraft_workers.config.sharding import BLOCK_DEPTH
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.utils.startup import SetupError

WHOLE = 0
"""As the size of a block: all of a matrix's outputs or inputs."""

_SKIP_KEYS = ("ignore", "modules_to_not_convert", "ignored_layers", "exclude_modules")
_FP8_GROUP = 256
_MODELOPT_FP8, _MODELOPT_NVFP4 = ("fp8", "fp8_per_channel_per_token"), ("nvfp4", "w4a16_nvfp4")
_CONTAINERS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)


class Names:
    """Names of modules or of their parents, with wildcards, or patterns that start with `re:`."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._plain: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for name in names:
            if name.startswith("re:") or "*" in name:
                pattern = name[3:] if name.startswith("re:") else fnmatch.translate(name)
                with suppress(re.error):
                    self._patterns.append(re.compile(pattern))
            else:
                self._plain.add(name)

    def __contains__(self, module: str) -> bool:
        for name in (module, module.replace("model.", "model.language_model.", 1)):
            parts = name.split(".")
            runs = (".".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j))
            if not self._plain.isdisjoint(runs) or any(p.match(name) for p in self._patterns):
                return True
        return False


@dataclass(frozen=True)
class Scheme:
    """One of the ways in which a checkpoint's matrices are quantized."""

    bits: int
    block: tuple[int, int]
    """The outputs and inputs that share a scale."""
    is_float: bool = False
    symmetric: bool = True
    reordered: bool = False
    """Whether each input has a group index."""
    packing: Packing | None = None
    targets: Names | None = None
    """None for any linear layer."""


@dataclass(frozen=True)
class QuantizationConfig:
    """Only an outline goes by the names of modules. Stored tensors show their own scheme."""

    method: str
    schemes: tuple[Scheme, ...]
    skipped: Names = field(default_factory=Names)
    has_head: bool = False
    """Whether the LM head counts among the linear layers."""


_NVFP4 = Scheme(4, (1, 16), is_float=True)


class _UnsupportedError(Exception):
    """Its text names a setting."""


def parse_quantization(config: Fields) -> QuantizationConfig | None:
    # MLX writes the second key.
    key = next((key for key in ("quantization_config", "quantization") if key in config), None)
    if key is None:
        return None
    settings = config.section(key)
    method = settings.text("quant_method", "").lower()
    if method not in _METHODS:
        raise SetupError(
            f"{method.upper()} quantized weights ({key}) are not supported; use the model's "
            "unquantized, GGUF, AWQ, GPTQ, compressed-tensors or FP8 checkpoint".lstrip()
        )
    try:
        schemes = tuple(map(_checked, _METHODS[method](settings)))
    except _UnsupportedError as error:
        raise SetupError(f"{method.upper()} with {error} ({key}) is not supported") from None
    skipped = [name for each in _SKIP_KEYS for name in settings.texts(each)]
    if method == "gptq":
        rules = settings.section("dynamic").values
        skipped += [f"re:{rule[2:]}" for rule in rules if rule.startswith("-:")]
    has_head = method == "compressed-tensors" or settings.values.get("lm_head") is True
    return QuantizationConfig(method, schemes, Names(skipped), has_head)


def _awq(settings: Fields) -> list[Scheme]:
    for key in ("version", "format", "checkpoint_format"):
        _one_of(settings, key, "gemm")
    if settings.text("backend", "") == "llm-awq":
        raise _UnsupportedError("backend llm-awq")
    if not settings.flag("zero_point", default=True):
        raise _UnsupportedError("zero_point false")
    _refuse_any(settings, "adapter", "rotation")
    if (bits := settings.integer("bits", 4)) != 4:
        raise _UnsupportedError(f"{bits} bits")
    return [Scheme(bits, _group(settings, 128), symmetric=False, packing="awq")]


def _gptq(settings: Fields) -> list[Scheme]:
    key = "checkpoint_format" if "checkpoint_format" in settings else "format"
    packing: Packing = "gptq_v2"
    if _one_of(settings, key, "gptq", "gptq_v2") == "gptq":
        by_words = "gptqmodel" in str(settings.section("meta").values.get("quantizer")).lower()
        packing = "gptq_words" if by_words else "gptq"
    _one_of(settings, "pack_dtype", "int32")
    _refuse_any(settings, "is_marlin_format", "adapter", "rotation")

    def scheme(own: Fields, targets: Names | None = None) -> Scheme:
        reordered = own.flag("desc_act") and not own.flag("static_groups")
        bits, block = own.integer("bits", 4), _group(own, 128)
        return Scheme(bits, block, False, own.flag("sym"), reordered, packing, targets)

    rules = settings.section("dynamic")
    overrides = [
        scheme(rules.section(rule).over(settings.values), Names([f"re:{rule.removeprefix('+:')}"]))
        for rule in rules.values
        if not rule.startswith("-:")
    ]
    return [*overrides, scheme(settings)]


def _compressed_tensors(settings: Fields) -> list[Scheme]:
    _refuse_any(settings, "transform_config")
    if (sparse := settings.section("sparsity_config").text("format", "dense")) != "dense":
        raise _UnsupportedError(f"sparsity_config {sparse}")
    groups, schemes = settings.section("config_groups"), []
    for name in groups.values:
        if "weights" not in (group := groups.section(name)):
            continue
        container = _one_of(group if "format" in group else settings, "format", *_CONTAINERS)
        weights, targets = group.section("weights"), group.texts("targets")
        is_float = _one_of(weights, "type", "int", "float") == "float"
        order = weights.values.get("actorder")
        scheme = Scheme(
            weights.integer("num_bits", 8),
            _block(weights),
            is_float,
            weights.flag("symmetric", default=True),
            order is True or order in ("group", "dynamic"),
            targets=None if "Linear" in targets else Names(targets),
        )
        if is_float and scheme.bits == 4:
            if not container.endswith("fp4-pack-quantized"):
                raise _UnsupportedError(f"4-bit floats in the format {container}")
            scheme = replace(scheme, packing="divided" if scheme.block[1] == 16 else None)
        elif not is_float and container != "pack-quantized":  # Each code has a byte.
            scheme = replace(scheme, bits=max(scheme.bits, 8), packing="signed")
        schemes.append(scheme)
    return sorted(schemes, key=lambda scheme: scheme.targets is None)


def _fp8(settings: Fields) -> list[Scheme]:
    _one_of(settings, "fmt", "e4m3")
    _one_of(settings, "activation_scheme", "dynamic", "static")
    blocks = [(WHOLE, WHOLE), (1, WHOLE)]
    if "weight_block_size" in settings:
        blocks = [_pair(settings, "weight_block_size")]
    schemes = [Scheme(8, block, is_float=True) for block in blocks]
    if "moe_quant_algo" in settings:
        _one_of(settings, "moe_quant_algo", *_MODELOPT_NVFP4)
        schemes.insert(0, replace(_NVFP4, targets=Names(["experts"])))
    return schemes


def _modelopt(settings: Fields) -> list[Scheme]:
    known = (*_MODELOPT_FP8, *_MODELOPT_NVFP4)
    algorithm = _one_of(settings, "quant_algo", *known, "mixed_precision")
    if algorithm in known:
        return [_NVFP4] if algorithm in _MODELOPT_NVFP4 else _fp8(settings)
    layers = settings.section("quantized_layers")
    in_nvfp4 = [
        name
        for name in layers.values
        if _one_of(layers.section(name), "quant_algo", *known) in _MODELOPT_NVFP4
    ]
    return [replace(_NVFP4, targets=Names(in_nvfp4)), *_fp8(settings)]


_METHODS: dict[str, Callable[[Fields], list[Scheme]]] = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": lambda _: [Scheme(8, (1, WHOLE), is_float=True)],
    "modelopt": _modelopt,
    "mxfp4": lambda _: [Scheme(4, (1, 32), is_float=True, targets=Names(["experts"]))],
}


def _checked(scheme: Scheme) -> Scheme:
    outputs, inputs = scheme.block
    if scheme.bits not in (4, 8):
        raise _UnsupportedError(f"{scheme.bits} bits")
    if scheme.is_float and (scheme.reordered or not scheme.symmetric):
        raise _UnsupportedError("floats that have zero points or an actorder")
    if scheme.is_float and scheme.bits == 4:
        fits = scheme.block in ((1, 16), (1, 32))
    elif outputs > 1:
        fits = scheme.is_float
    else:
        fits = inputs % (_FP8_GROUP if scheme.is_float else BLOCK_DEPTH) == 0
    if not fits:
        block = f"blocks of {list(scheme.block)}" if outputs > 1 else f"group_size {inputs or -1}"
        kind = "floats" if scheme.is_float else "integers"
        raise _UnsupportedError(f"{block} for {scheme.bits}-bit {kind}")
    return scheme


def _block(weights: Fields) -> tuple[int, int]:
    inferred = "group" if "group_size" in weights else "tensor"
    strategies = (inferred, "tensor", "channel", "group", "tensor_group", "block")
    match _one_of(weights, "strategy", *strategies):
        case "tensor":
            return WHOLE, WHOLE
        case "channel":
            return 1, WHOLE
        case "block":
            return _pair(weights, "block_structure")
    return _group(weights)


def _group(settings: Fields, default: int | None = None) -> tuple[int, int]:
    return 1, max(settings.integer("group_size", default, minimum=-1), WHOLE)


def _pair(settings: Fields, key: str) -> tuple[int, int]:
    """For each packed block, the kernels take one scale along the inputs and two along outputs."""
    block = settings.ids(key)
    if len(block) != 2 or any(size % BLOCK_DEPTH or not size for size in block):
        raise _UnsupportedError(f"a {key} other than two multiples of {BLOCK_DEPTH}")
    return block[0], block[1]


def _one_of(settings: Fields, key: str, *values: str) -> str:
    """The first value is the default."""
    if (found := settings.text(key, values[0])).lower() not in values:
        raise _UnsupportedError(f"{key} {found}")
    return found.lower()


def _refuse_any(settings: Fields, *keys: str) -> None:
    for key in keys:
        if value := settings.values.get(key):
            raise _UnsupportedError(f"{key} {reprlib.repr(value)}")
