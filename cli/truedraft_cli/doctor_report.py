"""What `doctor` reports with --model and with --verify, as names and values.

This module is slow to import, so the command imports it only when it is needed.
"""

from collections.abc import Iterator
from dataclasses import replace

from truedraft_cli.doctor_advice import (
    Facts,
    ability_facts,
    drafter_facts,
    flags_that_fit,
    format_bytes,
    memory_facts,
    memory_needs,
)
from truedraft_cli.output import CommandError
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.placement.arrangement import (
    Arrangement,
    arrange,
    choose_transport,
    describe_transport,
)
from truedraft_cluster.placement.checks import check_options
from truedraft_cluster.placement.cores import plan_cores
from truedraft_cluster.placement.machine import Host, Machine, format_ranges
from truedraft_cluster.placement.planner import ReplicaSpec, plan_arranged
from truedraft_cluster.placement.preflight import check_servable, outline_drafter, outline_target
from truedraft_cluster.runtime.environment import check_cluster
from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.config.drafter import KIND_NAMES
from truedraft_workers.config.kv_cache import PAGE_TOKENS
from truedraft_workers.loader.checkpoint import is_outline
from truedraft_workers.ops import kernel_sets
from truedraft_workers.protocol.rank_config import Cores
from truedraft_workers.utils.startup import SetupError

BREAK = ("", "")
_FITS = "fits in sizes and taps; only acceptance shows whether it was trained for this model"


def plan_facts(options: EngineOptions, machine: Machine) -> Facts:
    """Raises `SetupError` if a server would, after all that is known by then."""
    check_options(options)
    check_cluster(replace(options.cluster, hosts=None))  # Here --hosts needs no cluster.
    target = outline_target(options)
    yield "Model", _describe_checkpoint(target)
    check_servable(target, None)
    yield "Family", target.config.model_type
    yield from ability_facts(target)
    if target.adapter:
        yield "Adapter", f"{target.adapter.name}, which fits"
    if draft := outline_drafter(options, target):
        yield "Drafter", _describe_checkpoint(draft)
        yield "Kind of drafter", ", ".join(_describe_drafter(draft, target))
        check_servable(target, draft)
        yield "Pair", _FITS if draft.drafter else "fits: their tokenizers agree"

    hosts = [Host("", "", machine, target, draft)]
    if (count := options.cluster.hosts or 1) > 1:
        hosts = [replace(hosts[0], id=str(index), address=str(index)) for index in range(count)]
        yield "Hosts", f"{count}, each taken to be like this one"
    elif options.cluster.ray_address or options.cluster.ray_head:
        yield "Hosts", "this one alone; --hosts N plans for N like it"

    arrangement = arrange(options, hosts)
    refusal: SetupError | None = None
    replica_specs: tuple[ReplicaSpec, ...] = ()
    try:
        replica_specs = plan_arranged(arrangement, None)
    except SetupError as error:
        refusal = error
    yield BREAK
    yield from _placement(arrangement, replica_specs)
    yield from _sizes(arrangement)
    if target.is_guessed or (draft and draft.is_guessed):
        yield "Sizes", "estimated from the config, so a server downloads even what seems too big"
    if replica_specs:
        yield from _capacity(arrangement, replica_specs[0])
    needs = memory_needs(options, hosts)
    yield BREAK
    yield from memory_facts(needs)
    if options.draft_checkpoint is None:
        shortest = next(iter(needs.values()))[0].context
        yield BREAK
        yield from drafter_facts(
            options, hosts, min(shortest, target.config.max_position_embeddings)
        )
    yield BREAK
    if not refusal:
        yield "Verdict", "it runs here with these options"
        return
    if flags := flags_that_fit(options, needs):
        yield "Verdict", f"it does not start with these options, and fits with {flags}"
    else:
        yield "Verdict", "it is supported, but too big for this memory"
    raise refusal


def verify_facts(options: EngineOptions, machine: Machine) -> Facts:
    """If a check fails, raises `CommandError` after both checks, and times nothing."""
    # The self-test needs torch and the kernels, which a plan does not.
    from truedraft_workers.selftest.harness import dummy_checkpoint
    from truedraft_workers.selftest.run import TOLERANCE, SelfTest

    check_options(options)
    (cores,) = plan_cores(
        Host("", "", machine, dummy_checkpoint(tiny=True), None), 1, options.threads
    )
    gpu = 0 if options.device == "cuda" else None
    formats = options.dtype, options.kv_dtype, options.quantize
    self_test = SelfTest(cores, kernel_sets.asked(options.numerics), gpu, *formats)
    yield "Verifying", f"{self_test.name}, of class {self_test.numerics_class}"
    yield "Threads", _describe_cores(cores)

    results = dict(self_test.check_ops())
    failed = [name for name, passed in results.items() if not passed]
    agreement = {
        "fma": "the bytes of the portable kernels",
        "amx": "the bytes of the portable kernels, or on bf16 tiles their results up to rounding",
    }.get(self_test.numerics_class, f"the portable kernels' results within {TOLERANCE:g}")
    yield "Ops", f"{len(results) - len(failed)} of {len(results)} checks give {agreement}"
    for name in failed:
        yield "Failed", name
    fault = self_test.find_fault()
    yield "Row independence", f"failed: {fault}" if fault else "holds"
    if failed or fault:
        raise CommandError(f"{self_test.name} failed verification, so do not serve with it")

    seconds = self_test.pass_seconds()
    bandwidth, flops = self_test.peaks()
    yield "Memory bandwidth", f"{bandwidth / 1e9:.1f} GB/s"
    units = "vector units" if gpu is None else "matrix units, in bf16"
    yield "Arithmetic peak", f"{flops / 1e9:.0f} GFLOP/s on {units}"
    config = self_test.checkpoint.config
    yield (
        "Passes",
        f"{config.num_hidden_layers} layers of width {config.hidden_size}, "
        f"with {format_bytes(self_test.step_bytes)} of random weights",
    )
    for rows, each in seconds.items():
        share = f"{self_test.step_bytes / each / bandwidth:.0%} of the bandwidth"
        cost = share if rows == 1 else f"{each / seconds[1]:.2f} times one row"
        yield f"{rows} row{'s' * (rows > 1)}", f"{each * 1e3:.2f} ms, {cost}"


def _describe_checkpoint(checkpoint: Checkpoint) -> str:
    return checkpoint.name + (" (not downloaded yet)" if is_outline(checkpoint) else "")


def _describe_drafter(draft: Checkpoint, target: Checkpoint) -> Iterator[str]:
    yield KIND_NAMES[draft.kind]
    if taps := draft.taps_in(target.config):
        yield f"on hidden state{'s' * (len(taps) > 1)} {' '.join(map(str, taps))}"
    if draft.most_drafts:
        yield f"up to {draft.most_drafts} drafts a round"
    if draft.drafter and (size := draft.drafter.vocabulary.reduced_size):
        yield f"choosing among {size} tokens"


def _placement(arrangement: Arrangement, replica_specs: tuple[ReplicaSpec, ...]) -> Facts:
    """The memory nodes are known only if there are `replica_specs`."""
    options = arrangement.options
    yield "Plan", f"--tp {options.tp} --replicas {options.replicas}"
    transports = []
    for replica, slots in enumerate(arrangement.slots):
        places = [(host, slot) for host, own in slots.items() for slot in own]
        rank_hosts = tuple(host for host, _ in places)
        transport = choose_transport(options.transport, map(str, rank_hosts))
        transports.append(describe_transport(transport, rank_hosts))
        for rank, (host, slot) in enumerate(places):
            parts = [f"host {host}"] if len(arrangement.host_ranks) > 1 else []
            parts.append(_describe_cores(arrangement.cores[host][slot]))
            if arrangement.gpus:
                gpu = arrangement.gpus[slot]
                parts.insert(0, f"GPU {gpu.index} ({gpu.name})")
            elif replica_specs:
                nodes = format_ranges(replica_specs[replica].rank_cores[rank].memory_nodes)
                parts.append(f"memory on node {nodes}" if nodes else "memory not bound")
            yield f"Replica {replica}, rank {rank}", ", ".join(parts)
    yield "Transport", ", ".join(dict.fromkeys(transports))


def _describe_cores(cores: Cores) -> str:
    threads = f"{len(cores.ids)} thread{'s' * (len(cores.ids) > 1)}"
    where = f"{'anywhere on' if cores.roam else 'on'} CPUs {format_ranges(cores.affinity)}"
    return f"{threads} {where}{' (waits sleep)' * cores.shared}"


def _sizes(arrangement: Arrangement) -> Facts:
    memory = arrangement.memory
    yield "Weights", f"{format_bytes(memory.weight_bytes)} a replica"
    yield "KV cache for a token", format_bytes(sum(memory.token_bytes))


def _capacity(arrangement: Arrangement, replica_spec: ReplicaSpec) -> Facts:
    memory, limits = arrangement.memory, replica_spec.limits
    ranks = range(len(memory.token_bytes))
    pool = format_bytes(memory.cache(ranks, limits))
    yield "KV cache", f"{pool} a replica, for {limits.pages * PAGE_TOKENS} tokens"
    if side := memory.side_pools.size(ranks, limits):
        yield "Of that, windows and states", format_bytes(side)
    yield "Buffers", f"up to {format_bytes(memory.buffers(ranks, limits))} a replica"
    yield "Context length", f"{limits.context_length} tokens"
    yield "Running requests", f"up to {limits.sequences} a replica"
    for slot, gpu in enumerate(arrangement.gpus):
        rank = [slot % len(ranks)]
        yield (
            f"Memory of GPU {gpu.index}",
            f"{format_bytes(memory.runtime(rank) + memory.full(rank, limits))}, "
            f"of {format_bytes(gpu.free_bytes)} free",
        )
    for index, (host, own) in enumerate(() if arrangement.gpus else arrangement.host_ranks):
        runtime = memory.runtime(own)
        yield (
            f"Memory of host {index}" if len(arrangement.host_ranks) > 1 else "Memory needed",
            f"{format_bytes(runtime + memory.loaded(own))} at the start and up to "
            f"{format_bytes(runtime + memory.full(own, limits))}, "
            f"of {format_bytes(host.machine.memory_available_bytes)} available",
        )
