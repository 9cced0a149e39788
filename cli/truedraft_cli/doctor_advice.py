"""What `doctor` says that a model can do, what memory each context takes, and what could draft."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from truedraft_cluster.config import SELF, EngineOptions
from truedraft_cluster.frontend.chat_check import chat_obstacle
from truedraft_cluster.frontend.chat_template import load_chat_tokenizer
from truedraft_cluster.placement.arrangement import arrange
from truedraft_cluster.placement.drafters import suggest_drafters
from truedraft_cluster.placement.machine import Host
from truedraft_cluster.placement.preflight import outline_target, without_warnings
from truedraft_cluster.placement.sizing import Need, need_of, needs_by_quantization, usual_contexts
from truedraft_cluster.structured.detect import detect_formats
from truedraft_workers.config.attention import AttentionConfig, DividedScaling
from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.config.model import Quantization

Facts = Iterator[tuple[str, str]]
Needs = dict[Quantization | None, list[Need]]

_COLUMN = 19
_ALL_OF_IT = 2**31


def ability_facts(target: Checkpoint) -> Facts:
    tokenizer = load_chat_tokenizer(target)
    yield "Images", "yes" if target.vision else f"no: {target.why_no_vision}"
    if obstacle := chat_obstacle(tokenizer):
        yield "Chat", f"no: {obstacle}; send raw prompts, or give --chat-template"
        yield from ((name, "no: that needs a chat") for name in ("Tools", "Reasoning"))
        return
    formats = detect_formats(tokenizer, "auto", "auto")
    yield "Chat", "yes"
    own = formats.tool != "generic"
    yield "Tools", f"yes, in the {formats.tool} format" + ("" if own else ", not one of its own")
    reasons = formats.reasoning != "none"
    yield "Reasoning", f"yes, in the {formats.reasoning} format" if reasons else "no"


def with_longest_context(options: EngineOptions, target: Checkpoint) -> Checkpoint:
    """A model with LongRoPE opens with its short context, unless a longer one is asked for."""
    mixers = (layer.mixer for layer in target.stack.layers)
    scalings = {mixer.rotary.scaling for mixer in mixers if isinstance(mixer, AttentionConfig)}
    if any(isinstance(each, DividedScaling) and each.attention_factor != 1 for each in scalings):
        return outline_target(replace(options, context_length=_ALL_OF_IT))
    return target


def memory_needs(options: EngineOptions, hosts: Sequence[Host]) -> Needs:
    target = with_longest_context(options, hosts[0].target)
    contexts = usual_contexts(target.config.max_position_embeddings, options.context_length)
    hosts = [replace(host, target=target) for host in hosts]
    return dict(needs_by_quantization(options, hosts, contexts))


def memory_facts(needs: Needs) -> Facts:
    def row(cells: Iterator[str]) -> str:
        return "".join(f"{cell}  ".ljust(_COLUMN) for cell in cells).rstrip()

    yield "One request of", row(f"{need.context} tokens" for need in next(iter(needs.values())))
    for quantization, each in needs.items():
        name = f"With --quantize {quantization}" if quantization else "As stored"
        yield (
            name,
            row(f"{format_bytes(n.size_bytes)} {'fits' if n.fits else 'too big'}" for n in each),
        )


def flags_that_fit(options: EngineOptions, needs: Needs) -> str | None:
    """The most precise weights that fit at all, with the longest context that they leave."""
    sizes = {"--kv-cache-gib": options.kv_cache_gib, "--memory-fraction": options.memory_fraction}
    instead = "".join(f" in place of {flag}" for flag, size in sizes.items() if size)
    for quantization, each in needs.items():
        if context := max((need.context for need in each if need.fits), default=0):
            weights = f"--quantize {quantization} " if quantization else ""
            cache = f"--context-length {context} --kv-cache-tokens {context}"
            return f"{weights}{cache} --max-running-requests 1{instead}"
    return None


def drafter_facts(options: EngineOptions, hosts: Sequence[Host], context: int) -> Facts:
    """`--draft self` is left out unless it fits beside one request of `context` tokens."""
    name = "Drafters to try"
    for each in suggest_drafters(options, hosts[0].target):
        if each.draft == SELF:
            alone = [replace(host, draft=None) for host in hosts]
            own = replace(options, draft=SELF, draft_revision=None, draft_quantize="auto")
            with without_warnings():
                if not need_of(arrange(own, alone), context).fits:
                    continue
        yield name, f"--draft {each.draft}  ({each.reason})"
        name = "or"


def format_bytes(size: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20)):
        if size >= 2**power:
            return f"{size / 2**power:.1f} {unit}"
    return f"{size / 2**10:.1f} KiB"
