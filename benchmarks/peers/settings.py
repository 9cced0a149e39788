"""The named settings of each peer, and the command line that serves one."""

import ctypes.util
import os
import re
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.peers import common
from benchmarks.peers.common import DRAFT_GGUF_TYPE, GGUF_TYPES, Folder
from truedraft_workers.utils.startup import SetupError

HOST = "127.0.0.1"
CONTEXT_LENGTH = 4096
_DRAFT = "{draft}"
_VLLM_SERVER = "vllm.entrypoints.launchers.api_server.entry"


@dataclass(frozen=True)
class Setup:
    folder: Folder
    model: str
    draft: str
    context: int = CONTEXT_LENGTH
    """The most tokens of a request."""
    slots: int = 1
    """The requests at once, for an engine that has to be told."""


@dataclass(frozen=True)
class Command:
    """Serves one setting, once it is given `--host` and `--port`."""

    arguments: list[str]
    environment: dict[str, str]


def _llama(setup: Setup, weights: str) -> Command:
    server = setup.folder.llama_program("llama-server")
    flags = "--no-cache-prompt --offline --no-ui" + " --kv-unified" * (setup.slots > 1)
    return _gguf_server(server, setup, weights, flags)


def _ik(setup: Setup, weights: str) -> Command:
    server = setup.folder.ik / "build" / "bin" / "llama-server"
    flags = "--log-disable --webui none --api-key-file /dev/stdin"
    if not weights.endswith("_k_m"):  # These prefill faster as they are.
        flags += " --run-time-repack"
    if setup.slots > 1:  # Its flash attention fails an assertion on several sequences.
        flags += " --flash-attn off"
    return _gguf_server(server, setup, weights, flags)


def _gguf_server(server: Path, setup: Setup, weights: str, own_flags: str) -> Command:
    model = setup.folder.gguf(setup.model, weights)
    flags = (
        f"--threads {common.cores()} --ctx-size {setup.context * setup.slots}"
        f" --parallel {setup.slots} --flash-attn auto --cache-ram 0"
        # Their own defaults truncate the distribution, which no other engine here does.
        f" --top-k 0 --top-p 1 --min-p 0 {own_flags}"
    )
    arguments = [_installed(server), "--model", _installed(model), "--alias", setup.model]
    return Command([*arguments, *flags.split()], {})


def _llama_draft(setup: Setup) -> str:
    return _installed(setup.folder.gguf(setup.draft, DRAFT_GGUF_TYPE))


def _vllm(setup: Setup, weights: str) -> Command:
    root = setup.folder.vllm
    # `vllm serve` fails, because it looks up its version under the official package's name.
    server = [_installed(root / "bin" / "python"), "-m", _VLLM_SERVER]
    flags = (
        f"--dtype {_TORCH_DTYPES[weights]} --max-model-len {setup.context}"
        " --kv-cache-memory-bytes 2G --no-enable-prefix-caching --disable-log-stats"
        " --disable-uvicorn-access-log"
    )
    # vLLM asks for both libraries, and warns that speculation is much slower without the second.
    preloads = [ctypes.util.find_library("tcmalloc_minimal"), *root.glob("lib/libiomp5.so")]
    environment = {
        "LD_PRELOAD": ":".join(str(library) for library in preloads if library),
        "PATH": f"{root / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": HOST,
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CACHE_ROOT": str(root / "cache"),
        "TORCHINDUCTOR_CACHE_DIR": str(root / "cache" / "inductor"),
        # By default the scheduler is a process of its own, which keeps a core and spins on it.
        # This puts the model in that process. `--distributed-executor-backend mp` parts them.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
        "OMP_NUM_THREADS": str(common.cores()),
        "KMP_BLOCKTIME": "5",
    }
    model = str(common.checkpoint_folder(setup.model))
    arguments = [*server, "--model", model, "--served-model-name", setup.model, *flags.split()]
    return Command(arguments, common.OFFLINE | environment)


def _openvino(setup: Setup, weights: str) -> Command:
    python = _installed(setup.folder.openvino / "bin" / "python")
    model = _installed(setup.folder.openvino_model(setup.model, weights))
    flags = f"--threads {common.cores()}"
    if weights == "int8":  # Its default quantizes activations in groups of 32, which is slower.
        flags += " --property DYNAMIC_QUANTIZATION_GROUP_SIZE=128"
    return _library_server(python, "openvino", model, setup, flags)


def _transformers(setup: Setup, weights: str) -> Command:
    model, flags = str(common.checkpoint_folder(setup.model)), f"--dtype {_TORCH_DTYPES[weights]}"
    return _library_server(sys.executable, "transformers", model, setup, flags)


def _library_server(python: str, engine: str, model: str, setup: Setup, flags: str) -> Command:
    server = [python, "-m", f"benchmarks.peers.{engine}_server", model, "--name", setup.model]
    environment = {"PYTHONPATH": str(common.PROJECT), "OMP_NUM_THREADS": str(common.cores())}
    arguments = [*server, "--context-length", str(setup.context), *flags.split()]
    return Command(arguments, common.OFFLINE | environment)


def _draft_folder(setup: Setup) -> str:
    return str(common.checkpoint_folder(setup.draft))


def _installed(path: Path) -> str:
    if not path.exists():
        raise SetupError(
            f"{path} is missing; run benchmarks.peers.install with the same folder and models"
        )
    return str(path)


@dataclass(frozen=True)
class Engine:
    command: Callable[[Setup, str], Command]
    weights: tuple[str, ...]
    speculation: dict[str, str]
    """The flags that each kind adds to plain decoding."""
    draft: Callable[[Setup], str] | None = None
    body: dict[str, object] = field(default_factory=dict)
    """What each request must say, because the server has no flag for it."""


_TORCH_DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}
_LLAMA_DRAFT = f"--model-draft {_DRAFT} --spec-draft-n-max 15 --spec-draft-p-min 0.5"


def _llama_ngram(kind: str, match: int) -> str:
    # The defaults (match 12, draft 48) suit long edits on a GPU, and seldom fire in 128 tokens.
    return f"--spec-{kind}-size-n {match} --spec-{kind}-size-m 15"


ENGINES = {
    "llama": Engine(
        _llama,
        GGUF_TYPES,
        {
            "draft": f"--spec-type draft-simple {_LLAMA_DRAFT}",
            "draft-ngram": f"--spec-type draft-simple,ngram-simple {_LLAMA_DRAFT} "
            + _llama_ngram("ngram-simple", match=6),
            **{
                kind: f"--spec-type {kind} {_llama_ngram(kind, match=3)}"
                for kind in ("ngram-simple", "ngram-map-k", "ngram-map-k4v")
            },
            "ngram-mod": "--spec-type ngram-mod --spec-ngram-mod-n-match 6"
            " --spec-ngram-mod-n-min 1 --spec-ngram-mod-n-max 15",
            "ngram-cache": "--spec-type ngram-cache",
        },
        _llama_draft,
    ),
    "ik": Engine(_ik, GGUF_TYPES, {}, body={"cache_prompt": False}),
    "openvino": Engine(_openvino, tuple(common.OPENVINO_TYPES), {}),
    "vllm": Engine(
        _vllm,
        tuple(_TORCH_DTYPES),
        {
            "draft": f"--speculative-config.method draft_model --speculative-config.model {_DRAFT}"
            " --speculative-config.num_speculative_tokens 5",
            "ngram": "--speculative-config.method ngram --speculative-config.prompt_lookup_min 2"
            " --speculative-config.prompt_lookup_max 5"
            " --speculative-config.num_speculative_tokens 8",
        },
        _draft_folder,
    ),
    "transformers": Engine(
        _transformers,
        tuple(_TORCH_DTYPES),
        {"draft": f"--assistant {_DRAFT}", "ngram": "--lookup-tokens 10"},
        _draft_folder,
    ),
}


@dataclass(frozen=True)
class Peer:
    name: str
    engine: Engine
    weights: str
    flags: list[str]

    def command(self, setup: Setup) -> Command:
        plain, draft = self.engine.command(setup, self.weights), self.engine.draft
        flags = [draft(setup) if draft and flag == _DRAFT else flag for flag in self.flags]
        return Command([*plain.arguments, *flags], plain.environment)


def parse_peer(text: str) -> Peer:
    """Reads `[NAME=]ENGINE-WEIGHTS[-SPECULATION] [FLAGS]`. Later flags win in every engine."""
    match = re.fullmatch(r"(?:(\w[\w.-]*)=)?((\w+)-(\w+)(?:-(\S+))?)(\s.*)?", text, re.DOTALL)
    if match is None:
        raise SetupError(f"{text!r} is not of the form [NAME=]ENGINE-WEIGHTS[-SPECULATION] [FLAGS]")
    name, setting, engine_name, weights, kind, extra = match.groups()
    _check_choice("engine", engine_name, list(ENGINES))
    engine = ENGINES[engine_name]
    _check_choice(f"{engine_name} weights", weights, list(engine.weights))
    if kind:
        _check_choice(f"{engine_name} speculation", kind, list(engine.speculation))
    try:
        flags = shlex.split(f"{engine.speculation[kind] if kind else ''} {extra or ''}")
    except ValueError as error:
        raise SetupError(f"cannot read the flags of {text!r}: {error}") from error
    if any(flag.partition("=")[0] in ("--host", "--port") for flag in flags):
        raise SetupError(f"{setting}: a peer listens on a free port of {HOST}, and nowhere else")
    return Peer(name or setting, engine, weights, flags)


def _check_choice(what: str, given: str, choices: list[str]) -> None:
    if given not in choices:
        raise SetupError(f"unknown {what} {given!r}; choose from {', '.join(choices) or 'none'}")
