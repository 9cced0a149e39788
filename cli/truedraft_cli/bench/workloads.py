"""Prompts files as workloads, and how their answers are scored."""

import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from truedraft_cli import output
from truedraft_cli.flags.sampling import Settings
from truedraft_cli.prompts import Prompt, read_prompts

# A hyphen after a word or a bracket, as in "16-3", is not a sign.
_NUMBER = re.compile(
    r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: list[Prompt]
    expected: tuple[str | None, ...]


def read_workloads(paths: list[Path], limit: int | None, settings: Settings) -> list[Workload]:
    stems = [path.stem for path in paths]
    workloads = []
    for path in paths:
        prompts = read_prompts(path)[:limit]
        settings.check(prompts)
        name = path.stem if stems.count(path.stem) == 1 else str(path)
        # The report's heading gives the flags, which these lines do not follow.
        if own := sorted({option for prompt in prompts for option in prompt.options}):
            name += f" (own {', '.join(own)})"
        workloads.append(Workload(name, prompts, _expected_answers(path, prompts)))
    return workloads


def _expected_answers(path: Path, prompts: list[Prompt]) -> tuple[str | None, ...]:
    answers = [prompt.answer for prompt in prompts]
    scored = tuple(a if a is not None and last_number(a) is not None else None for a in answers)
    if unscored := scored.count(None) - answers.count(None):
        output.warning(f'{path}: an "answer" without a number is not scored ({unscored} of them)')
    return scored


def last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    return Decimal(re.sub("[,$]", "", numbers[-1])) if numbers else None
