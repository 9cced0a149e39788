"""`truedraft doctor`: what this machine offers, and how a server would use it."""

import re
import textwrap
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from truedraft_cli import output
from truedraft_cli.flags.engine import EngineFlags
from truedraft_cli.flags.groups import field_name, with_flag_groups, with_model_argument
from truedraft_cli.flags.sglang import with_cpu_variable
from truedraft_cli.output import CommandError
from truedraft_cluster.placement.machine import Machine, format_ranges, inspect_machine

_HUGE_PAGES_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")

_NAME_COLUMNS, _VALUE_COLUMNS = 22, 72
_VERIFIED_FLAGS = ("--device", "--numerics", "--dtype", "--kv-dtype", "--quantize", "--threads")


@with_model_argument
@with_flag_groups
def doctor(
    engine: EngineFlags,
    replicas: Annotated[
        int | None, typer.Option(help="Copies of the model.", metavar="N", min=1)
    ] = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Check the kernels on this device, and time them.")
    ] = False,
) -> None:
    """Show what this machine offers, and with --model, whether and how that would run here."""
    given = [*engine.given, *(["--replicas"] if replicas else [])]
    planned = [flag for flag in given if not (verify and flag in _VERIFIED_FLAGS)]
    if planned and engine.model is None:
        raise CommandError(f"a plan with {', '.join(planned)} needs a model: give --model")
    options = with_cpu_variable(engine.options()) if planned else None
    machine = inspect_machine()
    _show(_machine_facts(machine).items())
    if options:
        # Imported here, so that no other command loads the hub's client just to parse its options.
        from truedraft_cli.doctor_report import plan_facts

        output.write("\n")
        _show(plan_facts(replace(options, replicas=replicas or 1), machine))
    elif not verify:
        _show([("Model families", _families())])
    if verify:
        from truedraft_cli.doctor_report import verify_facts

        names = map(field_name, _VERIFIED_FLAGS)
        flags = EngineFlags(model="stand-in", **{name: getattr(engine, name) for name in names})
        output.write("\n")
        _show(verify_facts(flags.options(), machine))


def _show(facts: Iterable[tuple[str, str]]) -> None:
    for name, value in facts:
        output.write(f"{name:<{_NAME_COLUMNS}}  {value}".rstrip() + "\n")


def _families() -> str:
    # Imported here, as the extension is below.
    from truedraft_workers.models.registry import FAMILIES

    lines = textwrap.wrap(", ".join(sorted(FAMILIES)), _VALUE_COLUMNS)
    return f"\n{'':<{_NAME_COLUMNS}}  ".join(lines)


def _machine_facts(machine: Machine) -> dict[str, str]:
    # Imported here, so that no other command loads the extension just to parse its options.
    from truedraft_workers.ops import kernel_sets
    from truedraft_workers.ops.gpu.discovery import describe_driver

    forced = kernel_sets.forced()
    chosen = kernel_sets.choose(forced) + (", set by TRUEDRAFT_ISA" if forced else "")
    nodes = " | ".join(format_ranges(node.cores) for node in machine.numa_nodes)
    quota, limit = machine.cpu_quota, machine.memory_limit_bytes
    physical = machine.physical_cores
    return {
        "CPU": machine.cpu_name,
        "Kernel set": f"{chosen} (available: {', '.join(kernel_sets.available())})",
        "AMX": kernel_sets.amx_obstacle() or "available, with --numerics amx",
        "Cores": f"{len(machine.cores)} ({format_ranges(machine.cores)})",
        "Physical cores": f"{len(physical)} ({format_ranges(physical)})",
        "NUMA nodes": f"{len(machine.numa_nodes)} (cores {nodes})",
        "Memory": f"{machine.memory_available_bytes / 2**30:.1f} GiB available"
        f" of {machine.memory_total_bytes / 2**30:.1f} GiB",
        "Cgroup CPU quota": "none" if quota is None else f"{quota:g} cores",
        "Cgroup memory limit": "none" if limit is None else f"{limit / 2**30:.1f} GiB",
        "Transparent huge pages": describe_huge_pages(_HUGE_PAGES_SETTING),
        **({"NVIDIA driver": driver} if (driver := describe_driver()) else {}),
    }


def describe_huge_pages(setting: Path) -> str:
    try:
        selected = re.search(r"\[(\w+)\]", setting.read_text())
    except OSError:
        selected = None
    mode = selected[1] if selected else "unavailable"
    return mode if mode in ("always", "madvise") else f"{mode} (weights are read more slowly)"
