"""The ENGINE options, declared once for every command that can start a server."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Literal

import typer

from truedraft_cli.errors import CommandError
from truedraft_cluster.options import LOOKUP, EngineOptions
from truedraft_workers.spec import Dtype, Matmul, Quantization


def _flag(help_text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help_text, rich_help_panel="Engine", **settings)


def _count(help_text: str) -> Any:
    return _flag(help_text, min=1, metavar="N")


Model = Annotated[str | None, _flag("The target: a hub id or a folder.", metavar="ID_OR_DIR")]
Draft = Annotated[
    str,
    _flag(
        "A smaller model or a DFlash drafter, lookup in the text so far, an int4 copy of the "
        "target, or none.",
        metavar="ID_OR_DIR|lookup|self|none",
    ),
]


@dataclass(frozen=True)
class EngineFlags:
    """The options as typed. Each field but `given` is a flag."""

    model: Model = None
    revision: Annotated[str | None, _flag("The target's branch, tag or commit.")] = None
    draft: Draft = LOOKUP
    draft_revision: Annotated[str | None, _flag("The drafter's branch, tag or commit.")] = None
    width: Annotated[str, _flag("Drafted tokens in a round.", metavar="auto|N")] = "auto"
    tp: Annotated[int, _count("Tensor-parallel ranks.")] = EngineOptions.tp
    device: Annotated[
        Literal["auto", "cpu", "cuda"], _flag("Where to compute. Only CPUs are supported.")
    ] = "auto"
    dtype: Annotated[Dtype, _flag("float32 keeps activations and KV in fp32.")] = (
        EngineOptions.dtype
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
    prefill_chunk: Annotated[int, _count("Prompt tokens processed in a round.")] = (
        EngineOptions.prefill_chunk
    )
    kv_cache_tokens: Annotated[int | None, _count("KV cache size. Default: by free memory.")] = None
    threads: Annotated[int | None, _count("Threads a rank. Default: divide the cores.")] = None
    transport: Annotated[Literal["auto", "shm", "gloo"], _flag("How ranks gather.")] = (
        EngineOptions.transport
    )
    matmul: Annotated[Matmul, _flag("vendor uses torch's matmul if it proves exact.")] = (
        EngineOptions.matmul
    )
    allow_inexact: Annotated[
        bool, _flag("Keep a matmul that fails the start-up check.", "--allow-inexact")
    ] = False

    given: tuple[str, ...] = ()
    """The flags that were on the command line, even if with their default values."""

    def options(self) -> EngineOptions:
        if not self.model:
            raise CommandError("--model is required: give a hub id or a folder")
        self._refuse_unsupported()
        width = _parse_width(self.width)
        draft = None if self.draft == "none" else self.draft
        if draft == "":
            raise CommandError("--draft is empty: give a hub id, a folder, lookup, self or none")
        return EngineOptions(
            model=self.model,
            revision=self.revision,
            draft=draft,
            draft_revision=self.draft_revision,
            width=width,
            tp=self.tp,
            dtype=self.dtype,
            context_length=self.context_length,
            max_running_requests=self.max_running_requests,
            prefill_chunk=self.prefill_chunk,
            kv_cache_tokens=self.kv_cache_tokens,
            threads=self.threads,
            transport=self.transport,
            matmul=self.matmul,
            allow_inexact=self.allow_inexact,
            quantize=self.quantize,
            draft_quantize=self.draft_quantize,
        )

    def _refuse_unsupported(self) -> None:
        if self.device == "cuda":
            raise CommandError("--device cuda is not supported: this version runs on CPUs")
        if self.draft == "mtp":
            raise CommandError(
                "--draft mtp is not supported: give a hub id, a folder, lookup, self or none"
            )


def without_drafter(options: EngineOptions) -> EngineOptions:
    return replace(options, draft=None, draft_revision=None, draft_quantize="auto", width=None)


def _parse_width(text: str) -> int | None:
    if text == "auto":
        return None
    if not text.isdecimal():
        raise CommandError(f"--width must be auto or a whole number, not {text!r}")
    return int(text)


def with_engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Spreads a command's `engine` parameter into flags, since Typer reads only signatures.

    A parameter of the command replaces the flag of the same name.
    """
    own = dict(inspect.signature(command).parameters)
    del own["engine"]
    keyword = inspect.Parameter.KEYWORD_ONLY
    shared = {
        field.name: inspect.Parameter(
            field.name, keyword, default=field.default, annotation=field.type
        )
        for field in fields(EngineFlags)
        if field.name != "given" and field.name not in own
    }

    @functools.wraps(command)
    def wrapper(context: typer.Context, **values: Any) -> None:
        given = tuple(f"--{name.replace('_', '-')}" for name in shared if _was_typed(context, name))
        engine = EngineFlags(given=given, **{name: values.pop(name) for name in shared})
        command(engine=engine, **values)

    parameters = [
        inspect.Parameter("context", keyword, annotation=typer.Context),
        *(parameter.replace(kind=keyword) for parameter in own.values()),
        *shared.values(),
    ]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return wrapper


def _was_typed(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"
