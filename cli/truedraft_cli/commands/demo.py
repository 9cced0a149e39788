"""`truedraft demo`: one prompt with a drafter and without, side by side."""

import os
import sys
from dataclasses import replace
from typing import Annotated

import typer

from truedraft import Chunk, Completion
from truedraft_cli import output
from truedraft_cli.commands.parity import describe_position, first_difference
from truedraft_cli.connection import (
    check_chat_template,
    describe_speed,
    private_client,
    stream_answer,
    tokens_per_second,
)
from truedraft_cli.flags.engine import Draft, EngineFlags, Model, without_drafter
from truedraft_cli.flags.groups import with_flag_groups
from truedraft_cli.flags.sampling import MaxTokens, Seed, Settings, Temperature
from truedraft_cli.output import CommandError
from truedraft_cli.prompts import typed_text

PROMPT = "Write a Python function that checks whether a number is prime."


@with_flag_groups
def demo(
    engine: EngineFlags,
    prompt: Annotated[
        str, typer.Argument(help="What to answer. - is standard input.", metavar="PROMPT")
    ] = PROMPT,
    model: Model = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    draft: Draft = "HuggingFaceTB/SmolLM2-135M-Instruct",
    max_tokens: MaxTokens = 192,
    temperature: Temperature = 0.0,
    seed: Seed = 0,
) -> None:
    """Answer a prompt with and without a drafter, and compare speeds and logits."""
    options = replace(engine, model=model, draft=draft).options()
    if options.draft is None:
        raise CommandError("the demo compares a drafter with plain decoding: name one with --draft")
    settings = Settings(max_tokens, temperature, seed, trace=True, uncached=True)
    prompt = typed_text(prompt)
    if fault := settings.fault(prompt):
        raise CommandError(fault)

    with private_client(options, needs_chat=True) as client:
        check_chat_template(client, settings)
        info = client.info()
        name = info.drafter or info.drafter_kind
        output.write(f"Model: {model}\nKernel set: {info.kernel_set}\nPrompt: {prompt}\n")
        output.write(f"\nWith {name} drafting; accepted drafts look {_mark('like this')}:\n\n")
        drafted = stream_answer(client, prompt, settings, mark_drafts)
    with private_client(without_drafter(options)) as client:
        output.write("\nWithout a drafter:\n\n")
        plain = stream_answer(client, prompt, settings)
    report(drafted, plain)


def mark_drafts(chunk: Chunk) -> str:
    length = chunk.accepted_text_length
    return _mark(chunk.text[:length]) + chunk.text[length:] if length else chunk.text


def _mark(text: str) -> str:
    if sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        return typer.style(text, fg="green")
    return f"«{text}»"


def report(drafted: Completion, plain: Completion) -> None:
    output.write(f"\nWith the drafter: {describe_speed(drafted)}\n")
    output.write(f"Without:          {describe_speed(plain)}\n")
    if (fast := tokens_per_second(drafted)) and (slow := tokens_per_second(plain)):
        output.write(f"Speed-up:         {fast / slow:.2f}x\n")
    output.write(f"Logits digests:   {drafted.logits_digest}\n{'':18}{plain.logits_digest}\n")
    position = first_difference(drafted, plain)
    if position is not None:
        output.write(describe_position(position, {"with": drafted, "without": plain}))
        raise CommandError(f"the digests differ, from position {position} of the answer")
    output.write("The digests are equal: every logit is the same, bit for bit.\n")
