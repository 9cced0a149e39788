"""`truedraft parity`: checks that the logits are the same under every configuration."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice, product, zip_longest
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from truedraft import Client, Completion
from truedraft_cli import output
from truedraft_cli.connection import Outcome, answer_all, check_chat_template, private_client
from truedraft_cli.flags.engine import EngineFlags, without_drafter
from truedraft_cli.flags.groups import count, parse_list, with_flag_groups, with_model_argument
from truedraft_cli.flags.sampling import (
    IgnoreEos,
    Images,
    MaxTokens,
    PromptsFile,
    Raw,
    SamplingFlags,
    Seed,
    Settings,
)
from truedraft_cli.output import CommandError
from truedraft_cli.prompts import (
    Prompt,
    only_file,
    read_pictures,
    read_prompts,
    refuse_other_models,
    with_pictures,
)
from truedraft_cluster.config import EngineOptions

_BUILT_IN_PROMPTS = [
    Prompt(text, f"built-in prompt {number}")
    for number, text in enumerate(
        (
            "Write a Python function that merges two sorted lists.",
            "A train covers 210 km in 3 hours. How far does it get in 5? Show each step.",
            "Why is the sea salty?",
            "Translate into French: “The café opens at nine.”",
        ),
        start=1,
    )
]
_PICTURE_PROMPTS = [
    Prompt("Describe what you see.", "built-in prompt 1"),
    Prompt("Which colours are there, and is there any text?", "built-in prompt 2"),
]


@dataclass(frozen=True)
class Run:
    """Every prompt's answer under one configuration."""

    engine: EngineOptions
    concurrency: int
    temperature: float
    answers: Sequence[tuple[Prompt, Completion]]

    @property
    def name(self) -> str:
        server = _name_server(self.engine)
        return f"{server}, concurrency {self.concurrency}, temperature {self.temperature:g}"


@dataclass(frozen=True)
class _Difference:
    prompt: Prompt
    position: int
    sides: dict[str, Completion]


@with_model_argument
@with_flag_groups
def parity(
    sampling: SamplingFlags,
    engine: EngineFlags,
    width: Annotated[
        str, typer.Option("--width", "--widths", help="Draft widths.", metavar="auto|N,...")
    ] = "auto",
    tp: Annotated[str, typer.Option(help="Tensor-parallel sizes.", metavar="N,...")] = "1",
    concurrency: Annotated[str, typer.Option(help="Prompts in flight.", metavar="N,...")] = "1,4",
    temperature: Annotated[str, typer.Option(help="0 is greedy.", metavar="T,...")] = "0,0.8",
    prompts: PromptsFile = None,
    images: Images = None,
    raw: Raw = False,
    max_tokens: MaxTokens = 32,
    seed: Seed = 0,
    ignore_eos: IgnoreEos = False,
    in_process: Annotated[
        bool, typer.Option("--in-process", help="Run the ranks without Ray.")
    ] = False,
) -> None:
    """Check that drafter, width, TP size and concurrency leave every logit the same."""
    widths = parse_list("--width", width, str)
    servers = plan_servers(engine, widths, parse_list("--tp", tp, count))
    servers = [replace(s, cluster=replace(s.cluster, in_process=in_process)) for s in servers]
    concurrencies = parse_list("--concurrency", concurrency, count)
    if len(servers) == 1 and concurrencies == [1]:
        raise CommandError("nothing to compare: give --draft, or a --tp or --concurrency above 1")
    options = sampling.keywords()
    samplings = [
        Settings(
            max_tokens, value, seed, raw, ignore_eos, trace=True, options=options, uncached=True
        )
        for value in parse_list("--temperature", temperature, float)
    ]
    batch = _PICTURE_PROMPTS if images else _BUILT_IN_PROMPTS
    batch = read_prompts(only_file(prompts)) if prompts else batch
    pictures = read_pictures(images)
    batch = [replace(each, content=with_pictures(each.content, pictures)) for each in batch]
    samplings[0].check(batch)
    refuse_other_models(batch, engine.model)

    by_server: list[list[Run]] = []
    try:
        # Backwards, so that a drafter, width or TP size that cannot start fails early.
        for number, server in enumerate(reversed(servers), start=1):
            levels = sorted({1, *concurrencies}) if server is servers[0] else concurrencies
            with private_client(server) as client:
                check_chat_template(client, samplings[0], batch)
                if server.width is not None:  # A drafter's block may have lowered it.
                    server = replace(server, width=client.info().width)
                output.note(f"Server {number} of {len(servers)}: {_name_server(server)}")
                by_server.insert(0, [])
                for level, settings in product(levels, samplings):
                    answers = _answer(client, batch, settings, level)
                    by_server[0].append(Run(server, level, settings.temperature, answers))
    except BaseException:
        if runs := [*chain(*by_server)]:
            output.write("Cut short. The finished runs, compared with each other:\n")
            _tabulate(runs)
        raise
    report([*chain(*by_server)])


def plan_servers(engine: EngineFlags, widths: list[str], tps: list[int]) -> list[EngineOptions]:
    """The reference comes first: plain decoding on one rank."""
    asked = [replace(engine, tp=str(n), width=width).options() for n, width in product(tps, widths)]
    plain = [replace(without_drafter(asked[0]), tp=tp) for tp in tps]
    if 1 in tps:
        plain.insert(0, plain[tps.index(1)])
    else:  # The user's lists of CPUs are for more ranks than the reference has.
        plain.insert(0, replace(plain[0], tp=1, cpu_bind=None))
    return list(dict.fromkeys([*plain, *asked]))


def _answer(
    client: Client, batch: list[Prompt], settings: Settings, concurrency: int
) -> list[tuple[Prompt, Completion]]:
    """Repeats prompts where there are too few to keep `concurrency` of them in flight."""
    prompts = list(islice(cycle(batch), max(len(batch), concurrency)))
    answers = []

    def take(index: int, outcome: Outcome) -> None:
        if not isinstance(outcome, Completion):
            raise CommandError(prompts[index].locate(outcome))
        answers.append((prompts[index], outcome))

    answer_all(client, prompts, settings, concurrency, take)
    return answers


def report(runs: Sequence[Run]) -> None:
    if differences := _tabulate(runs):
        raise CommandError(f"parity failed: {differences} answers differ from the reference")
    output.write("\nAll token ids and logit digests are equal.\n")


def _tabulate(runs: Sequence[Run]) -> int:
    """Compares each run with the first one of its temperature, and counts the differences."""
    references = {run.temperature: run for run in reversed(runs)}
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for heading in ("Width", "TP", "Concurrency", "Temperature", "Tokens/round", "Equal answers"):
        table.add_column(heading, justify="right")
    differences = []
    for run in runs:
        reference = references[run.temperature]
        found = _compare(reference, run)
        differences += found
        equal = f"{len(run.answers) - len(found)} of {len(run.answers)}"
        table.add_row(
            _name_width(run.engine),
            str(run.engine.tp),
            str(run.concurrency),
            f"{run.temperature:g}",
            _tokens_per_round(run),
            "reference" if run is reference else equal,
            style="red" if found else None,
        )
    Console().print(table)
    if differences:
        first = differences[0]
        output.write(f"\nFirst difference: {first.prompt.origin}, position {first.position}\n")
        output.write(describe_position(first.position, first.sides))
    return len(differences)


def first_difference(left: Completion, right: Completion) -> int | None:
    """The first emitted position whose token or logits differ, or that only one answer has."""
    for position, (a, b) in enumerate(zip_longest(_positions(left), _positions(right))):
        if a != b:
            return position
    return None


def _positions(completion: Completion) -> list[tuple[int, str]]:
    # Strict, because answers without traces would otherwise compare equal.
    pairs = zip(completion.token_ids, completion.trace, strict=True)
    return [(token_id, entry.digest) for token_id, entry in pairs]


def describe_position(position: int, sides: Mapping[str, Completion]) -> str:
    """A line for each side. Nine digits tell any two fp32 values apart."""
    lines = []
    for name, completion in sides.items():
        if position >= len(completion.trace):
            lines.append(f"  {name}: ended after {len(completion.trace)} tokens\n")
            continue
        entry = completion.trace[position]
        top = " and ".join(
            f"{logit:.9g} (id {token_id})"
            for token_id, logit in zip(entry.top_ids, entry.top_logits, strict=True)
        )
        lines.append(
            f"  {name}: token {entry.token_id}, top logits {top}, "
            f"margin {entry.margin:.9g}, digest {entry.digest[:12]}\n"
        )
    return "".join(lines)


def _compare(reference: Run, run: Run) -> list[_Difference]:
    expected = {repr(prompt): answer for prompt, answer in reversed(reference.answers)}
    return [
        _Difference(prompt, position, {reference.name: expected[repr(prompt)], run.name: actual})
        for prompt, actual in run.answers
        if (position := first_difference(expected[repr(prompt)], actual)) is not None
    ]


def _tokens_per_round(run: Run) -> str:
    """Leaves out each answer's first token, which comes from prefill, so that plain gives 1."""
    rounds = sum(answer.spec_verify_ct for _, answer in run.answers)
    tokens = sum(len(answer.token_ids) - 1 for _, answer in run.answers)
    return f"{tokens / rounds:.2f}" if rounds else "-"


def _name_width(engine: EngineOptions) -> str:
    if engine.draft is None:
        return "plain"
    return "auto" if engine.width is None else str(engine.width)


def _name_server(engine: EngineOptions) -> str:
    return f"{'width ' if engine.draft else ''}{_name_width(engine)}, TP {engine.tp}"
