"""`truedraft bench`: its flags. The work is done in `truedraft_cli.bench`."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from truedraft_cli import output
from truedraft_cli.bench import report, servers
from truedraft_cli.bench.endpoints import NEUTRAL_OPTIONS
from truedraft_cli.bench.results import Results, load
from truedraft_cli.bench.runner import BUILT_IN_WORKLOADS, Benchmark, read_workloads
from truedraft_cli.connection import AccessFlags
from truedraft_cli.flags.engine import EngineFlags
from truedraft_cli.flags.groups import (
    count,
    parse_list,
    was_typed,
    with_flag_groups,
    with_model_argument,
)
from truedraft_cli.flags.sampling import IgnoreEos, MaxTokens, Raw, Seed, Settings, Temperature
from truedraft_cli.output import CommandError

Texts = list[str] | None

_REPORTING_FLAGS = ("--from", "--chart", "--baseline")


def _named(help_text: str, metavar: str) -> Any:
    return typer.Option(help=help_text, metavar=metavar, rich_help_panel="Configurations")


def _number(help_text: str, least: int) -> Any:
    return typer.Option(help=help_text, min=least, metavar="N")


def _file(flag: str, help_text: str) -> Any:
    return typer.Option(flag, help=help_text, metavar="FILE")


@with_model_argument
@with_flag_groups
def bench(
    context: typer.Context,
    access: AccessFlags,
    engine: EngineFlags,
    variant: Annotated[Texts, _named("ENGINE with other options.", "NAME=FLAGS")] = None,
    server: Annotated[Texts, _named("A running server's gRPC port.", "[NAME=]HOST:PORT")] = None,
    metrics: Annotated[Texts, _named("A --server's /metrics.", "[NAME=]URL")] = None,
    url: Annotated[Texts, _named("An OpenAI-compatible server.", "[NAME=]URL")] = None,
    url_model: Annotated[Texts, _named("The model to ask a --url for.", "[NAME=]MODEL")] = None,
    url_body: Annotated[Texts, _named("More fields for a --url.", "[NAME=]JSON")] = None,
    api_key_env: Annotated[Texts, _named("Holds a --url's API key.", "[NAME=]VARIABLE")] = None,
    baseline: Annotated[str | None, _named("Default: the first configuration.", "NAME")] = None,
    prompts: Annotated[
        list[Path] | None,
        _file("--prompts", "A workload. Repeatable. Default: code, maths and chat."),
    ] = None,
    limit: Annotated[int | None, _number("Use the first N prompts of each file.", 1)] = None,
    max_tokens: MaxTokens = 128,
    ignore_eos: IgnoreEos = False,
    raw: Raw = False,
    temperature: Temperature = 0.0,
    seed: Seed = 0,
    warmups: Annotated[int, _number("Short untimed requests to each configuration.", 0)] = 2,
    repeats: Annotated[int, _number("Times to answer each prompt.", 1)] = 1,
    concurrency: Annotated[
        str | None,
        typer.Option(help="Most in flight. Default: 1, or any with a rate.", metavar="N,..."),
    ] = None,
    request_rate: Annotated[
        float | None, typer.Option(help="Poisson arrivals a second.", metavar="R")
    ] = None,
    json_path: Annotated[Path | None, _file("--json", "Save every request's numbers.")] = None,
    chart: Annotated[Path | None, _file("--chart", "Draw a bar chart: .svg or .png.")] = None,
    saved: Annotated[list[Path] | None, _file("--from", "Report saved results again.")] = None,
) -> None:
    """Time plain and speculative decoding, or any servers, against each other."""
    if saved:
        _refuse_measuring_flags(context)
    inputs = [*(prompts or []), *(saved or [])]
    if chart:
        report.check_chart_path(chart)
        report.check_writable(chart, [*inputs, json_path] if json_path else inputs)
    if saved:
        reports = _report_again(saved, baseline)
    else:
        backends: list[servers.Backend] = [
            *servers.engines(engine, variant or []),
            *servers.servers(server or [], metrics or [], access),
            *servers.urls(url or [], url_model or [], url_body or [], api_key_env or [], access),
        ]
        servers.check_names([each.name for each in backends], baseline)
        if json_path:
            report.check_writable(json_path, inputs)
        settings = Settings(
            max_tokens, temperature, seed, raw, ignore_eos, options=NEUTRAL_OPTIONS, uncached=True
        )
        benchmark = Benchmark(
            backends=backends,
            baseline=baseline,
            workloads=read_workloads(prompts or BUILT_IN_WORKLOADS, limit, settings),
            settings=settings,
            concurrencies=_concurrencies(concurrency, request_rate),
            request_rate=request_rate,
            warmups=warmups,
            repeats=repeats,
        )
        reports = [benchmark.run(json_path)]
    if chart:
        report.draw_chart(reports, chart)


def _refuse_measuring_flags(context: typer.Context) -> None:
    for parameter in context.command.params:
        flag = parameter.opts[0]
        if was_typed(context, parameter.name or "") and flag not in _REPORTING_FLAGS:
            raise CommandError(f"{flag} cannot go with --from, which measures nothing")


def _concurrencies(text: str | None, request_rate: float | None) -> list[int | None]:
    if request_rate is not None and not 0 < request_rate < math.inf:
        raise CommandError(f"--request-rate must be above 0, not {request_rate:g}")
    if text is None:
        return [1 if request_rate is None else None]
    return [*parse_list("--concurrency", text, count)]


def _report_again(paths: list[Path], baseline: str | None) -> list[Results]:
    reports = [load(path) for path in paths]
    if baseline is not None:
        for path, results in zip(paths, reports, strict=True):
            if baseline not in results.names:
                raise CommandError(f"--baseline {baseline} is not a configuration in {path}")
            results.choose_baseline(baseline)
    for results in reports:
        if results is not reports[0]:
            output.write("\n")
        report.print_heading(results)
        for section in results.sections:
            report.print_section(section, results.names)
    return reports
