"""The keywords of `LLM`, and the flags of `serve` that they become.

Types are checked here, before anything starts. Ranges and combinations are left to the server.
"""

import difflib
import os
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, Literal, TypedDict, get_args, get_origin

from truedraft._errors import InvalidRequestError

PathOrName = str | os.PathLike[str]


class EngineOptions(TypedDict, total=False):
    """Each is the flag of the same name in docs/cli.md. None asks for the default."""

    revision: str | None
    lora: PathOrName | None
    lora_revision: str | None
    mmproj: PathOrName | None
    max_image_tokens: int | None
    draft: PathOrName | None
    """A drafter or a smaller model, or "auto" (the default), "mtp", "lookup", "self" or "none"."""
    draft_revision: str | None
    width: int | Literal["auto"] | None
    tp: int | Literal["auto"] | None
    replicas: int | None
    device: Literal["auto", "cpu", "cuda"] | None
    dtype: Literal["auto", "bfloat16", "float32"] | None
    kv_dtype: Literal["auto", "int8"] | None
    quantize: Literal["int8", "int4"] | None
    draft_quantize: Literal["auto", "int8", "int4", "none"] | None
    context_length: int | None
    max_running_requests: int | None
    prefill_chunk: int | None
    kv_cache_tokens: int | None
    kv_cache_gib: float | None
    memory_fraction: float | None
    no_prefix_cache: bool | None
    cache_dir: PathOrName | None
    cache_dir_gib: float | None
    threads: int | None
    cpu_bind: str | None
    transport: Literal["auto", "shm", "gloo"] | None
    numerics: Literal["fma", "amx"] | None
    matmul: Literal["exact", "vendor"] | None
    allow_inexact: bool | None
    ray_address: str | None
    ray_head: str | None
    hosts: int | None
    step_timeout: float | None
    heartbeat_timeout: float | None
    recovery_timeout: float | None
    chat_template: PathOrName | None
    """The path of a Jinja file."""
    tool_format: str | None
    reasoning_format: str | None
    allowed_media_domains: list[str] | None


_VLLM_NAMES = {
    "tensor_parallel_size": "tp",
    "data_parallel_size": "replicas",
    "max_model_len": "context_length",
    "max_num_seqs": "max_running_requests",
    "gpu_memory_utilization": "memory_fraction",
    "speculative_config": "draft",
}
# For each type in an annotation: what to call it, and the classes whose objects are taken for it.
_TYPES: dict[object, tuple[str, type | tuple[type, ...]]] = {
    bool: ("True or False", bool),
    int: ("an integer", Integral),
    float: ("a number", Real),
    str: ("a string", str),
    os.PathLike[str]: ("a path", os.PathLike),
    list[str]: ("a list of strings", (list, tuple)),
}


def as_flags(model: PathOrName, options: Mapping[str, Any]) -> list[str]:
    _check("model", model, PathOrName)
    flags = _flags("model", model)
    for name, value in options.items():
        if name not in EngineOptions.__annotations__:
            raise _unknown(name)
        if value is not None:
            _check(name, value, EngineOptions.__annotations__[name])
            flags += _flags(name, value)
    return flags


def _flags(name: str, value: object) -> list[str]:
    flag = f"--{name.replace('_', '-')}"
    if isinstance(value, bool):
        return [flag] if value else []
    if isinstance(value, list | tuple):
        return [each for item in value for each in _flags(name, item)]
    written = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    if "\0" in written:
        raise InvalidRequestError(f"{name} must not have a NUL character")
    return [f"{flag}={written}"]  # One word, so that no value is taken for a flag.


def _check(name: str, value: object, annotation: object) -> None:
    wanted: list[str] = []
    for member in get_args(annotation):
        if get_origin(member) is Literal:
            if isinstance(value, str) and value in get_args(member):
                return
            wanted += map(repr, get_args(member))
        elif member in _TYPES:
            description, classes = _TYPES[member]
            if isinstance(value, classes) and isinstance(value, bool) == (member is bool):
                return
            wanted.append(description)
    raise InvalidRequestError(f"{name} must be {' or '.join(wanted)}, not {value!r}")


def _unknown(name: str) -> TypeError:
    close = difflib.get_close_matches(name, EngineOptions.__annotations__, n=1, cutoff=0.7)
    meant = _VLLM_NAMES.get(name) or next(iter(close), None)
    hint = f"did you mean {meant!r}?" if meant else "truedraft.EngineOptions lists them all"
    return TypeError(f"LLM() got an unexpected keyword argument {name!r}: {hint}")
