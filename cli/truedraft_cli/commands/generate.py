"""`truedraft generate`: answers a prompt or a file of prompts, as text or JSON Lines."""

import fcntl
import json
import os
import sys
import termios
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from truedraft import Completion
from truedraft_cli import output
from truedraft_cli.connection import (
    AccessFlags,
    Outcome,
    ServerAddress,
    answer_all,
    are_chats,
    check_chat_template,
    connect,
    describe_speed,
    private_client,
    stream_answer,
)
from truedraft_cli.flags.engine import EngineFlags
from truedraft_cli.flags.groups import with_flag_groups
from truedraft_cli.flags.sampling import (
    IgnoreEos,
    Images,
    MaxTokens,
    PromptsFile,
    Raw,
    SamplingFlags,
    Seed,
    Settings,
    Temperature,
)
from truedraft_cli.output import CommandError
from truedraft_cli.prompts import (
    Prompt,
    only_file,
    read_pictures,
    read_prompts,
    refuse_other_models,
    same_file,
    typed_text,
    with_pictures,
)

_JSON_FIELDS = (
    "text",
    "token_ids",
    "prompt_token_ids",
    "finish_reason",
    "seed",
    "cached_tokens",
    "ttft_seconds",
    "decode_seconds",
    "spec_verify_ct",
    "spec_num_correct_drafts",
    "spec_num_proposed_drafts",
    "spec_accept_rate",
    "spec_accept_length",
    "spec_correct_drafts_histogram",
)
_UNREAD_INPUT = (
    "standard input has text that is no part of the prompt: to answer it, give - as the PROMPT "
    "or as --prompts, and otherwise add </dev/null"
)


@with_flag_groups
def generate(
    sampling: SamplingFlags,
    access: AccessFlags,
    engine: EngineFlags,
    prompt: Annotated[
        str | None, typer.Argument(help="What to answer. - is standard input.", metavar="PROMPT")
    ] = None,
    prompts: PromptsFile = None,
    images: Images = None,
    server: ServerAddress = None,
    raw: Raw = False,
    max_tokens: MaxTokens = None,
    temperature: Temperature = 0.0,
    seed: Seed = None,
    ignore_eos: IgnoreEos = False,
    concurrency: Annotated[int, typer.Option(help="Prompts in flight.", min=1, metavar="N")] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print an object a prompt.")] = False,
    trace: Annotated[
        Path | None, typer.Option(help="Write each position's top logits here.", metavar="FILE")
    ] = None,
) -> None:
    """Answer a prompt, or a file of prompts."""
    connection = connect(engine, server, access)
    settings = Settings(
        max_tokens,
        temperature,
        seed,
        raw,
        ignore_eos,
        trace=trace is not None,
        options=sampling.keywords(),
    )
    path = only_file(prompts) if prompts else None
    batch = _gather_prompts(prompt, path, images, settings)
    inputs = {"prompts": path, "schema": sampling.json_schema}
    reads_stdin = any(same_file(each, "/dev/stdin") for each in inputs.values())
    # Input that the parent process shares, as in a `while read` loop, may be meant for the parent.
    inherited = same_file(f"/proc/{os.getppid()}/fd/0", "/dev/stdin")
    if not (reads_stdin or inherited) and _input_is_waiting():
        raise CommandError(_UNREAD_INPUT)
    if trace is not None:
        _check_trace_path(trace, inputs)
    if server is None:
        refuse_other_models(batch, engine.model)
        connection = private_client(engine.options(), are_chats(settings, batch))
    with connection as client, trace.open("w") if trace else nullcontext() as trace_file:
        check_chat_template(client, settings, batch)
        if any(each.model for each in batch):
            info = client.info()
            refuse_other_models(batch, info.served_model_name, info.model)
        writer = _Writer(batch, as_json, trace_file)
        if len(batch) == 1 and not as_json and "id" not in batch[0].ids:
            completion = stream_answer(client, batch[0].content, settings.of(batch[0]))
            writer.write_trace(0, completion)
            if sys.stderr.isatty():
                output.note(describe_speed(completion))
        else:
            answer_all(client, batch, settings, concurrency, writer.write)
    if not reads_stdin and _input_is_waiting():
        output.warning(_UNREAD_INPUT)
    if writer.failures:
        raise typer.Exit(1)


def _gather_prompts(
    prompt: str | None, path: Path | None, images: list[str] | None, settings: Settings
) -> list[Prompt]:
    if prompt is not None and path is None:
        batch = [Prompt(typed_text(prompt))]
    elif prompt is None and path is not None:
        batch = read_prompts(path)
    else:
        raise CommandError("give either a PROMPT or --prompts FILE; - is standard input in both")
    pictures = read_pictures(images)
    batch = [replace(each, content=with_pictures(each.content, pictures)) for each in batch]
    settings.check_options(batch)
    faults = [settings.of(each).fault(each.content) for each in batch]
    if all(faults):
        raise CommandError(batch[0].locate(faults[0]))
    return batch


def _input_is_waiting() -> bool:
    """Whether standard input has unread bytes. This neither reads nor blocks."""
    with suppress(OSError):
        if sys.stdin is not None and not (sys.stdin.closed or sys.stdin.isatty()):
            return any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))
    return False


def _check_trace_path(trace: Path, inputs: dict[str, Path | None]) -> None:
    try:
        trace.open("a").close()  # An earlier trace survives a server that does not start.
    except OSError as error:
        raise CommandError(f"cannot write {trace}: {error.strerror}") from error
    for what, path in inputs.items():
        if same_file(path, trace):
            raise CommandError(f"--trace would overwrite the {what} in {path}")


@dataclass
class _Writer:
    """Takes outcomes in input order, with gaps only when the command is cut short."""

    batch: list[Prompt]
    as_json: bool
    trace_file: TextIO | None
    written: int = 0
    failures: int = 0

    def write(self, index: int, outcome: Outcome) -> None:
        prompt = self.batch[index]
        if isinstance(outcome, Completion):
            self.write_trace(index, outcome)
        else:
            self.failures += 1
            output.error(prompt.locate(outcome))
        if self.as_json:
            for unfinished in self.batch[self.written : index]:  # So that line n is prompt n.
                output.write(_json_line(unfinished, {"error": "interrupted"}))
            output.write(_json_line(prompt, _describe(outcome)))
            self.written = index + 1
        elif isinstance(outcome, Completion):
            # After a gap, an answer's position no longer says whose it is.
            headed = "id" in prompt.ids or self.written != index
            output.write(f"{_heading(prompt) if headed else ''}{outcome.text}\n\n")
            self.written += 1

    def write_trace(self, index: int, completion: Completion) -> None:
        if self.trace_file is None:
            return
        for position, entry in enumerate(completion.trace):
            record = {
                "prompt_index": index,
                "position": position,
                "token_id": entry.token_id,
                "top_ids": entry.top_ids,
                "top_logits": entry.top_logits,
                "margin": entry.margin,
                "digest": entry.digest,
            }
            self.trace_file.write(_json_line(self.batch[index], record))
        self.trace_file.flush()


def _heading(prompt: Prompt) -> str:
    ids = (f", {name} {json.dumps(each, ensure_ascii=False)}" for name, each in prompt.ids.items())
    return f"==> line {prompt.line}{''.join(ids)} <==\n"


def _json_line(prompt: Prompt, fields: dict[str, Any]) -> str:
    place = {} if prompt.line is None else {"line": prompt.line, **prompt.ids}
    return json.dumps(place | fields) + "\n"


def _describe(outcome: Outcome) -> dict[str, Any]:
    if not isinstance(outcome, Completion):
        return {"error": str(outcome)}
    record = {name: getattr(outcome, name) for name in _JSON_FIELDS}
    if outcome.logits_digest:
        record["logits_digest"] = outcome.logits_digest
    if not outcome.exact:
        record["exact"] = False
    if outcome.warnings:
        record["warnings"] = outcome.warnings
    return record
