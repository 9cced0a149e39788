"""The ENGINE options, declared once for every command that can start a server."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from truedraft_cli.flags.groups import FlagGroup
from truedraft_cli.output import CommandError
from truedraft_cluster.config import AUTO, DEFAULT_CACHE_DIR_GIB, ClusterOptions, EngineOptions
from truedraft_workers.config.kv_cache import KvDtype
from truedraft_workers.config.model import Quantization
from truedraft_workers.protocol.rank_config import Matmul, Numerics


def _flag(help_text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help_text, rich_help_panel="Engine", **settings)


def _count(help_text: str) -> Any:
    return _flag(help_text, min=1, metavar="N")


Model = Annotated[
    str | None,
    _flag(
        "The target: a hub id, a folder, a GGUF file, or ID:TAG as in ID:Q4_K_M.",
        metavar="ID_OR_PATH",
    ),
]
Mmproj = Annotated[
    str | None,
    _flag(
        "A GGUF model's vision tower: a file, or a name or tag in the model's repository. "
        "Default: the one beside the model. none: take no images, with any model.",
        metavar="FILE|none",
    ),
]
Draft = Annotated[
    str,
    _flag(
        "A drafter or a smaller model; mtp, the target's own head; lookup in the text so far; "
        "self, an int4 copy of the target; or none. auto: mtp if there is a head, else lookup.",
        metavar="ID_OR_PATH|NAME",
    ),
]


@dataclass(frozen=True)
class EngineFlags(FlagGroup):
    model: Model = None
    revision: Annotated[str | None, _flag("The target's branch, tag or commit.")] = None
    lora: Annotated[
        str | None, _flag("A PEFT LoRA adapter to merge into the target.", metavar="ID_OR_FOLDER")
    ] = None
    lora_revision: Annotated[str | None, _flag("The adapter's branch, tag or commit.")] = None
    mmproj: Mmproj = None
    max_image_tokens: Annotated[int, _count("Larger pictures are scaled down to this.")] = (
        EngineOptions.max_image_tokens
    )
    draft: Draft = AUTO
    draft_revision: Annotated[str | None, _flag("The drafter's branch, tag or commit.")] = None
    width: Annotated[str, _flag("Drafted tokens in a round.", metavar="auto|N")] = "auto"
    tp: Annotated[
        str, _flag("Tensor-parallel ranks. auto: one for each NUMA node or GPU.", metavar="auto|N")
    ] = "1"
    device: Annotated[Literal["auto", "cpu", "cuda"], _flag("Where to compute. auto is cpu.")] = (
        "auto"
    )
    dtype: Annotated[
        Literal["auto", "bfloat16", "float32"], _flag("Of activations and KV. auto is bfloat16.")
    ] = EngineOptions.dtype
    kv_dtype: Annotated[KvDtype, _flag("Of the KV cache. auto follows --dtype.")] = (
        EngineOptions.kv_dtype
    )
    quantize: Annotated[Quantization | None, _flag("Quantize the target's weights.")] = None
    draft_quantize: Annotated[
        Literal["auto", "int8", "int4", "none"],
        _flag("The drafter's weights. auto: int8, and int4 for self."),
    ] = EngineOptions.draft_quantize
    context_length: Annotated[int | None, _count("Most tokens of prompt plus answer.")] = None
    max_running_requests: Annotated[int, _count("Most requests in a batch.")] = (
        EngineOptions.max_running_requests
    )
    prefill_chunk: Annotated[int, _count("The most prompt tokens in a round.")] = (
        EngineOptions.prefill_chunk
    )
    kv_cache_tokens: Annotated[int | None, _count("KV cache size. Default: by free memory.")] = None
    kv_cache_gib: Annotated[float | None, _flag("KV cache size in GiB.", metavar="GIB")] = None
    memory_fraction: Annotated[
        float | None, _flag("KV cache size, as memory for it and the weights.", metavar="SHARE")
    ] = None
    no_prefix_cache: Annotated[
        bool, _flag("Compute every prompt from its start.", "--no-prefix-cache")
    ] = False
    cache_dir: Annotated[
        Path | None, _flag("Keep prefixes here too, so that they outlive a restart.", metavar="DIR")
    ] = None
    cache_dir_gib: Annotated[
        float | None,
        _flag(f"The most that --cache-dir holds. Default: {DEFAULT_CACHE_DIR_GIB}.", metavar="GIB"),
    ] = None
    threads: Annotated[int | None, _count("Threads a rank. Default: divide the cores.")] = None
    cpu_bind: Annotated[
        str | None, _flag("The CPUs of each rank, as in 0-31|32-63.", metavar="LISTS")
    ] = None
    transport: Annotated[Literal["auto", "shm", "gloo"], _flag("How ranks gather.")] = "auto"
    numerics: Annotated[
        Numerics | None, _flag("Default: fma, the same bits on any CPU. amx: Intel's tiles.")
    ] = None
    matmul: Annotated[Matmul, _flag("vendor uses torch's matmul if it proves exact.")] = (
        EngineOptions.matmul
    )
    allow_inexact: Annotated[
        bool, _flag("Keep a matmul that fails the start-up check.", "--allow-inexact")
    ] = False
    ray_address: Annotated[
        str | None, _flag("Use the Ray cluster that this host has joined.", metavar="HOST:PORT")
    ] = None
    ray_head: Annotated[
        str | None, _flag("Start a Ray head here, for workers to join.", metavar="HOST[:PORT]")
    ] = None
    hosts: Annotated[int | None, _count("Hosts to wait for and use, this one included.")] = None
    step_timeout: Annotated[
        float, _flag("The longest that a round may take.", metavar="SECONDS")
    ] = ClusterOptions.step_timeout_seconds
    heartbeat_timeout: Annotated[
        float, _flag("The silence after which a process counts as lost.", metavar="SECONDS")
    ] = ClusterOptions.heartbeat_timeout_seconds

    def options(self) -> EngineOptions:
        if not self.model:
            raise CommandError("--model is required: give a hub id, a folder or a GGUF file")
        width = _auto_or_number("--width", self.width)
        draft = None if self.draft == "none" else self.draft
        if draft == "":
            raise CommandError(
                "--draft is empty: give a hub id, a path, auto, mtp, lookup, self or none"
            )
        return EngineOptions(
            model=self.model,
            revision=self.revision,
            lora=self.lora,
            lora_revision=self.lora_revision,
            mmproj=self.mmproj,
            max_image_tokens=self.max_image_tokens,
            draft=draft,
            draft_revision=self.draft_revision,
            width=width,
            tp=_auto_or_number("--tp", self.tp, least=1),
            dtype="auto" if self.dtype == "bfloat16" else self.dtype,
            kv_dtype=self.kv_dtype,
            context_length=self.context_length,
            max_running_requests=self.max_running_requests,
            prefill_chunk=self.prefill_chunk,
            kv_cache_tokens=self.kv_cache_tokens,
            kv_cache_gib=self.kv_cache_gib,
            memory_fraction=self.memory_fraction,
            prefix_cache=not self.no_prefix_cache,
            cache_dir=self.cache_dir,
            cache_dir_gib=self.cache_dir_gib,
            threads=self.threads,
            transport=self.transport,
            numerics=self.numerics,
            device="cpu" if self.device == "auto" else self.device,
            matmul=self.matmul,
            allow_inexact=self.allow_inexact,
            quantize=self.quantize,
            draft_quantize=self.draft_quantize,
            cpu_bind=self.cpu_bind,
            cluster=ClusterOptions(
                ray_address=self.ray_address,
                ray_head=self.ray_head,
                hosts=self.hosts,
                step_timeout_seconds=self.step_timeout,
                heartbeat_timeout_seconds=self.heartbeat_timeout,
            ),
        )


def without_drafter(options: EngineOptions) -> EngineOptions:
    return replace(options, draft=None, draft_revision=None, draft_quantize="auto", width=None)


def _auto_or_number(flag: str, text: str, least: int = 0) -> int | None:
    if text == "auto":
        return None
    if not re.fullmatch("[0-9]{1,9}", text) or int(text) < least:
        wanted = f"a whole number from {least}" if least else "a whole number"
        raise CommandError(f"{flag} must be auto or {wanted}, not {text!r}")
    return int(text)
