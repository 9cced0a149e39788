"""What `doctor --verify` says, as names and values."""

from collections.abc import Iterator

from truedraft_cli.output import CommandError
from truedraft_cli.plan_report import describe_cores, format_bytes
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.placement.checks import check_options
from truedraft_cluster.placement.cores import plan_cores
from truedraft_cluster.placement.machine import Host, Machine
from truedraft_workers.ops import kernel_sets
from truedraft_workers.selftest.harness import stand_in
from truedraft_workers.selftest.run import TOLERANCE, Subject, Trial


def verify_facts(options: EngineOptions, machine: Machine) -> Iterator[tuple[str, str]]:
    """If a check fails, raises `CommandError` after both checks, and times nothing."""
    check_options(options)
    (cores,) = plan_cores(Host("", "", machine, stand_in(tiny=True), None), 1, options.threads)
    gpu = 0 if options.device == "cuda" else None
    formats = options.dtype, options.kv_dtype, options.quantize
    trial = Trial(Subject(cores, kernel_sets.asked(options.numerics), gpu, *formats))
    yield "Verifying", f"{trial.name}, of class {trial.numerics_class}"
    yield "Threads", describe_cores(cores)

    results = dict(trial.check_ops())
    failed = [name for name, passed in results.items() if not passed]
    agreement = {
        "fma": "the bytes of the portable kernels",
        "amx": f"the bytes of the portable kernels, or on bf16 tiles within {TOLERANCE:g}",
    }.get(trial.numerics_class, f"the portable kernels' results within {TOLERANCE:g}")
    yield "Ops", f"{len(results) - len(failed)} of {len(results)} checks give {agreement}"
    for name in failed:
        yield "Failed", name
    fault = trial.find_fault()
    yield "Row independence", f"failed: {fault}" if fault else "holds"
    if failed or fault:
        raise CommandError(f"{trial.name} failed verification, so do not serve with it")

    seconds = trial.pass_seconds()
    bandwidth, flops = trial.peaks()
    yield "Memory bandwidth", f"{bandwidth / 1e9:.1f} GB/s"
    yield "Arithmetic peak", f"{flops / 1e9:.0f} GFLOP/s on {_units(gpu is not None)}"
    config = trial.checkpoint.config
    yield (
        "Passes",
        f"{config.num_hidden_layers} layers of width {config.hidden_size}, "
        f"with {format_bytes(trial.step_bytes)} of random weights",
    )
    for rows, each in seconds.items():
        share = f"{trial.step_bytes / each / bandwidth:.0%} of the bandwidth"
        cost = share if rows == 1 else f"{each / seconds[1]:.2f} times one row"
        yield f"{rows} row{'s' * (rows > 1)}", f"{each * 1e3:.2f} ms, {cost}"


def _units(on_gpu: bool) -> str:
    return "matrix units, in bf16" if on_gpu else "vector units"
