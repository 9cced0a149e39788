"""SGLang's flags that have no meaning here, each with the reason. Help leaves them out."""

import os
from dataclasses import make_dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from truedraft_cli.flags.groups import FlagGroup, field_name

_KERNELS = "the kernels are chosen for the device, as `truedraft doctor` shows"
_EXACT = "a draft is accepted only if it equals the target's token"
_GRAPHS = "a GPU replays passes of every size as graphs, and a CPU has none"
_NO_COMPILER = "the kernels are our own, and torch compiles none"

_SWITCHES = {
    "--trust-remote-code": "code in a checkpoint is never run",
    "--disable-overlap-schedule": "scheduling never overlaps a pass",
    "--disable-cuda-graph": _GRAPHS,
    "--enable-torch-compile": _NO_COMPILER,
    "--enable-deterministic-inference": "output is always deterministic",
    "--enable-metrics": "/metrics is always served",
    "--enable-cache-report": "cached tokens are always reported",
    "--skip-server-warmup": "the start-up check always runs",
    "--sleep-on-idle": "an idle server always sleeps",
}
_WITH_VALUES = {
    "--prefill-attention-backend": _KERNELS,
    "--decode-attention-backend": _KERNELS,
    "--speculative-draft-attention-backend": _KERNELS,
    "--sampling-backend": _KERNELS,
    "--grammar-backend": "grammars always use llguidance",
    "--cuda-graph-max-bs": _GRAPHS,
    "--torch-compile-max-bs": _NO_COMPILER,
    "--speculative-accept-threshold-single": _EXACT,
    "--speculative-accept-threshold-acc": _EXACT,
    "--speculative-attention-mode": _KERNELS,
    "--speculative-dspark-sps-table-path": "--width auto times its own passes",
    "--speculative-dspark-confidence-sts-path": "--width auto calibrates confidences as it runs",
    "--speculative-token-map": "only a drafter's own d2t reduces its vocabulary",
    "--page-size": "the page size is fixed",
    "--max-prefill-tokens": "--chunked-prefill-size alone limits prefill",
    "--schedule-policy": "requests start in order of arrival",
    "--random-seed": "each request has its own seed",
    "--decode-log-interval": "--log-interval sets the log's pace, in seconds",
    "--log-level": "the log has warnings, errors and the line of --log-interval",
}
_VARIABLES = {
    "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "only the target limits the context length",
}

if TYPE_CHECKING:
    IdleFlags = FlagGroup
else:
    IdleFlags = make_dataclass(
        "IdleFlags",
        [
            (field_name(flag), Annotated[kind | None, typer.Option(flag, hidden=True)], None)
            for kind, flags in ((bool, _SWITCHES), (str, _WITH_VALUES))
            for flag in flags
        ],
        bases=(FlagGroup,),
        frozen=True,
    )


def idle_flags(flags: IdleFlags) -> dict[str, str]:
    return {flag: (_SWITCHES | _WITH_VALUES)[flag] for flag in flags.given}


def idle_variables() -> dict[str, str]:
    return {name: reason for name, reason in _VARIABLES.items() if name in os.environ}
