"""The named settings of each peer, and the command line that serves one."""

import ctypes.util
import os
import re
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers import common
from benchmarks.peers.common import DRAFT_GGUF_TYPE, GGUF_TYPES, Folder
from truedraft_workers.utils.startup import SetupError

HOST = "127.0.0.1"
CONTEXT_LENGTH = 4096
_DRAFT = "{draft}"
_VLLM_SERVER = "vllm.entrypoints.launchers.api_server.entry"
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


@dataclass(frozen=True)
class Setup:
    folder: Folder
    model: str
    draft: str


@dataclass(frozen=True)
class Command:
    """Serves one setting, once it is given `--host` and `--port`."""

    arguments: list[str]
    environment: dict[str, str]


def _llama(setup: Setup, weights: str) -> Command:
    server = _installed(setup.folder.llama_program("llama-server"))
    model = _installed(setup.folder.gguf(setup.model, weights))
    flags = (
        f"--threads {common.cores()} --ctx-size {CONTEXT_LENGTH} --parallel 1 --flash-attn auto"
        " --no-cache-prompt --cache-ram 0 --offline --no-ui"
        # Its own defaults truncate the distribution, which no other engine here does.
        " --top-k 0 --top-p 1 --min-p 0"
    )
    return Command([server, "--model", model, "--alias", setup.model, *flags.split()], {})


def _llama_draft(setup: Setup) -> str:
    return _installed(setup.folder.gguf(setup.draft, DRAFT_GGUF_TYPE))


def _vllm(setup: Setup, weights: str) -> Command:
    root = setup.folder.vllm
    # `vllm serve` fails, because it looks up its version under the official package's name.
    server = [_installed(root / "bin" / "python"), "-m", _VLLM_SERVER]
    flags = (
        f"--dtype {_TORCH_DTYPES[weights]} --max-model-len {CONTEXT_LENGTH}"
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
    return Command(arguments, _OFFLINE | environment)


def _transformers(setup: Setup, weights: str) -> Command:
    server = str(Path(__file__).with_name("transformers_server.py"))
    model = str(common.checkpoint_folder(setup.model))
    flags = f"--dtype {_TORCH_DTYPES[weights]} --context-length {CONTEXT_LENGTH}"
    arguments = [sys.executable, server, model, "--name", setup.model, *flags.split()]
    return Command(arguments, _OFFLINE | {"OMP_NUM_THREADS": str(common.cores())})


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
    draft: Callable[[Setup], str]
    weights: tuple[str, ...]
    speculation: dict[str, str]
    """The flags that each kind adds to plain decoding."""


_TORCH_DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}
_LLAMA_DRAFT = f"--model-draft {_DRAFT} --spec-draft-n-max 15 --spec-draft-p-min 0.5"


def _llama_ngram(kind: str, match: int) -> str:
    # The defaults (match 12, draft 48) suit long edits on a GPU, and seldom fire in 128 tokens.
    return f"--spec-{kind}-size-n {match} --spec-{kind}-size-m 15"


ENGINES = {
    "llama": Engine(
        _llama,
        _llama_draft,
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
    ),
    "vllm": Engine(
        _vllm,
        _draft_folder,
        tuple(_TORCH_DTYPES),
        {
            "draft": f"--speculative-config.method draft_model --speculative-config.model {_DRAFT}"
            " --speculative-config.num_speculative_tokens 5",
            "ngram": "--speculative-config.method ngram --speculative-config.prompt_lookup_min 2"
            " --speculative-config.prompt_lookup_max 5"
            " --speculative-config.num_speculative_tokens 8",
        },
    ),
    "transformers": Engine(
        _transformers,
        _draft_folder,
        tuple(_TORCH_DTYPES),
        {"draft": f"--assistant {_DRAFT}", "ngram": "--lookup-tokens 10"},
    ),
}


@dataclass(frozen=True)
class Peer:
    name: str
    engine: Engine
    weights: str
    flags: list[str]

    def command(self, setup: Setup) -> Command:
        plain = self.engine.command(setup, self.weights)
        flags = [self.engine.draft(setup) if flag == _DRAFT else flag for flag in self.flags]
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
        raise SetupError(f"unknown {what} {given!r}; choose from {', '.join(choices)}")
