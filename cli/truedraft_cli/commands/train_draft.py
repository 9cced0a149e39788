"""`truedraft train-draft`: checks the flags and the prompts, and starts the training."""

import math
import shlex
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from truedraft_cli import output
from truedraft_cli.flags.sampling import Raw, Settings
from truedraft_cli.output import CommandError, show_progress
from truedraft_cli.prompts import (
    Prompt,
    only_file,
    read_prompts,
    refuse_options,
    refuse_other_models,
)
from truedraft_cluster.training.options import Kind, TrainingOptions
from truedraft_workers.protocol.sampling_params import SAMPLING_OPTIONS, SamplingParams
from truedraft_workers.training.job import Device


def _flag(help_text: str, metavar: str | None = None, **settings: Any) -> Any:
    return typer.Option(help=help_text, metavar=metavar, **settings)


def _count(help_text: str, least: int = 1, most: int | None = None) -> Any:
    return _flag(help_text, "N", min=least, max=most)


def train_draft(
    model: Annotated[str, _flag("The target: a hub id, a folder or a GGUF file.", "ID_OR_PATH")],
    prompts: Annotated[list[Path], _flag("JSON, or text with a prompt a line.", "FILE")],
    out: Annotated[str, _flag("A new or empty folder, or that of a run to resume.", "DIR")],
    revision: Annotated[str | None, _flag("The target's branch, tag or commit.")] = None,
    lora: Annotated[str | None, _flag("A LoRA adapter to merge into it.", "ID_OR_FOLDER")] = None,
    lora_revision: Annotated[str | None, _flag("The adapter's branch, tag or commit.")] = None,
    kind: Annotated[Kind | None, _flag("Default: dflash, or the kind of --init.")] = None,
    init: Annotated[str | None, _flag("A drafter to go on from.", "ID_OR_DIR")] = None,
    minutes: Annotated[
        float, _flag("The time for the whole run, answering included.", "M")
    ] = TrainingOptions.minutes,
    steps: Annotated[int | None, _count("End after this many steps, if that is sooner.")] = None,
    width: Annotated[int | None, _count("Most drafts in a round. Default: 8.", 2, 31)] = None,
    layers: Annotated[int | None, _count("Default: by the target's size.", most=64)] = None,
    learning_rate: Annotated[float | None, _flag("Default: by the target's size.", "RATE")] = None,
    max_tokens: Annotated[int, _count("Most tokens in an answer.", 2)] = TrainingOptions.max_tokens,
    raw: Raw = False,
    seed: Annotated[int, _count("For the weights and the order of prompts.", 0, 2**63 - 1)] = 0,
    disk_gib: Annotated[
        float | None, _flag("For stored answers. Default: 32, or half of what is free.", "GIB")
    ] = None,
    device: Annotated[Device, _flag("Where the drafter learns. The CPU answers.")] = "auto",
    workers: Annotated[int, _count("Processes on each host.", most=256)] = 1,
    threads: Annotated[
        int | None, _count("Threads a worker. Default: divide the cores.", most=1024)
    ] = None,
    ray_address: Annotated[
        str | None, _flag("Use the Ray cluster that this host has joined.", "HOST:PORT")
    ] = None,
    hosts: Annotated[int | None, _count("Hosts to wait for and use, this one included.")] = None,
) -> None:
    """Train a drafter on the target's own answers to some prompts."""
    started_at = time.monotonic()
    options = TrainingOptions(
        model=model,
        out=Path(out).expanduser(),
        revision=revision,
        lora=lora,
        lora_revision=lora_revision,
        kind=kind,
        init=init,
        minutes=minutes,
        steps=steps,
        width=width,
        layers=layers,
        learning_rate=learning_rate,
        max_tokens=max_tokens,
        raw=raw,
        seed=seed,
        disk_gib=disk_gib,
        device=device,
        workers=workers,
        threads=threads,
        ray_address=ray_address,
        hosts=hosts,
    )
    if not out:
        raise CommandError("--out is empty: give a folder")
    _check(options)
    batch = read_prompts(only_file(prompts))
    _check_prompts(batch, options)
    located = [(prompt.origin, prompt.content) for prompt in batch]

    # Imported here, so that no other command loads torch.
    from truedraft_cluster.training.run import prepare, train

    with show_progress() as progress:
        job, prompt_set = prepare(options, located, progress)
    output.show_server_log()
    best = train(options, job, prompt_set, output.note, started_at)
    given = {"--revision": revision, "--lora": lora, "--lora-revision": lora_revision}
    output.write(
        f"{out} holds the drafter of step {best.step:,}, "
        f"with {best.tokens_per_round:.2f} held-out tokens a round. To use it:\n"
        f"truedraft serve --model {shlex.quote(model)} "
        + "".join(f"{flag} {shlex.quote(value)} " for flag, value in given.items() if value)
        + f"--draft {shlex.quote(str(options.out.absolute()))}\n"
    )


def _check_prompts(prompts: list[Prompt], options: TrainingOptions) -> None:
    Settings(raw=options.raw).check(prompts)
    refuse_other_models(prompts, options.model)
    for prompt in prompts:
        harmless = [each for each in prompt.options if _changes_nothing(each, prompt, options)]
        refuse_options([prompt], "in training, which answers all alike", harmless)
        for message in () if isinstance(prompt.content, str) else prompt.content:
            if message.keys() != {"role", "content"} or not isinstance(message["content"], str):
                problem = 'in training, a message has just the strings "role" and "content"'
                raise CommandError(prompt.locate(problem))


def _changes_nothing(name: str, prompt: Prompt, options: TrainingOptions) -> bool:
    """Whether a prompt's own option leaves its greedy answer as training would generate it."""
    value = prompt.options[name]
    if name in SAMPLING_OPTIONS and name != "temperature":
        return not SamplingParams(**{name: value}).changes_logits
    as_here = {"temperature": 0, "max_tokens": options.max_tokens, "raw": options.raw}
    return name in ("seed", "cache_salt") or as_here.get(name) == value


def _check(options: TrainingOptions) -> None:
    if options.hosts is not None and options.ray_address is None:
        raise CommandError("--hosts needs a cluster; give --ray-address")
    for flag, value in (
        ("--minutes", options.minutes),
        ("--learning-rate", options.learning_rate),
        ("--disk-gib", options.disk_gib),
    ):
        if value is not None and not 0 < value < math.inf:
            raise CommandError(f"{flag} must be a number above 0, not {value:g}")
    for flag, value in (("--width", options.width), ("--layers", options.layers)):
        if value is not None and options.init is not None:
            raise CommandError(f"{flag} cannot be used with --init, whose shape is kept")
