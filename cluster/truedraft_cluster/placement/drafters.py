"""The drafters that are worth trying for a model, among them those that others have published.

The ids are from the hub's pages and the documents of `dflash`, llama.cpp and transformers. Only
SmolLM2's has been run with this server. A model is known by its name, since configs do not tell
releases apart.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from truedraft_cluster.config import LOOKUP, MTP, SELF, EngineOptions
from truedraft_cluster.placement.memory_model import build_memory_model
from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.config.drafter import KIND_NAMES, NetworkKind
from truedraft_workers.config.model import MoeConfig

_COSTLIEST_DRAFTER = 0.4
"""The share of a target's bytes for each token, above which a draft model is not suggested."""
_SMALLEST_TO_COPY = 10**9
"""With fewer bytes than this, a pass is too short for a copy of the model to save much of it."""
_HAS_RUN = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NOT_RUN = "it has not been run with this server"


@dataclass(frozen=True)
class Suggestion:
    draft: str
    """The value of `--draft`."""
    reason: str


@dataclass(frozen=True)
class Published:
    """A drafter that was trained for one model, and also fits its fine-tunes and conversions."""

    kind: NetworkKind
    model_type: str
    target: str
    repo: str


@dataclass(frozen=True)
class Sibling:
    """The smallest model of a series that shares a tokenizer."""

    series: str
    """A pattern in the names of its models."""
    vocab_sizes: tuple[int, ...]
    repo: str
    parameters: float


def _z_lab(model_type: str, *targets: str, suffix: str = "DFlash") -> list[Published]:
    kind: NetworkKind = "dflash2" if suffix == "DFlash2" else "dflash"
    return [Published(kind, model_type, each, f"z-lab/{each}-{suffix}") for each in targets]


_LLAMA_8B, _GLIMMER, _GEMMA = "Llama-3.1-8B", "Muse-Glimmer-30B", "gemma-4-31B"
PUBLISHED = (
    Published("dspark", "qwen3", "Qwen3-4B", "deepseek-ai/dspark_qwen3_4b_block7"),
    Published("dspark", "gemma4", _GEMMA, "RedHatAI/gemma-4-31B-it-speculator.dspark"),
    *_z_lab("qwen3_5", "Qwen3.8-27B", suffix="DFlash2"),
    *_z_lab("muse_glimmer", _GLIMMER, suffix="DFlash2"),
    Published("dflash", "muse_glimmer", _GLIMMER, "meta-models/Muse-Glimmer-30B-assistant"),
    Published("dflash", "llama", _LLAMA_8B, "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat"),
    *_z_lab("qwen3", "Qwen3-4B", "Qwen3-8B", suffix="DFlash-b16"),
    *_z_lab("qwen3_moe", "Qwen3-Coder-30B-A3B"),
    *_z_lab("qwen3_next", "Qwen3-Coder-Next"),
    *_z_lab("qwen3_5", "Qwen3.5-4B", "Qwen3.5-9B", "Qwen3.5-27B", "Qwen3.6-27B"),
    *_z_lab("qwen3_5_moe", "Qwen3.5-35B-A3B", "Qwen3.5-122B-A10B", "Qwen3.6-35B-A3B"),
    *_z_lab("gpt_oss", "gpt-oss-20b", "gpt-oss-120b"),
    *(
        Published("mtp", "gemma4", f"gemma-4-{size}", f"google/gemma-4-{size}-it-assistant")
        for size in ("E2B", "E4B", "26B-A4B", "31B")
    ),
    Published("mtp", "gemma4_unified", "gemma-4-12B", "google/gemma-4-12B-it-assistant"),
    Published("eagle3", "llama", _LLAMA_8B, "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B"),
    Published("eagle3", "llama", "Llama-3.3-70B", "yuhuili/EAGLE3-LLaMA3.3-Instruct-70B"),
    *(
        Published("eagle3", "qwen3", f"Qwen3-{size}", f"AngelSlim/Qwen3-{size}_eagle3")
        for size in ("1.7B", "4B", "8B", "14B", "32B")
    ),
    Published("eagle3", "qwen3_moe", "Qwen3-30B-A3B", "AngelSlim/Qwen3-a3B_eagle3"),
    Published("eagle3", "gemma4", _GEMMA, "RedHatAI/gemma-4-31B-it-speculator.eagle3"),
    Published(
        "eagle3", "gemma4", "gemma-4-26B-A4B", "RedHatAI/gemma-4-26B-A4B-it-speculator.eagle3"
    ),
    Published("eagle3", "gpt_oss", "gpt-oss-20b", "RedHatAI/gpt-oss-20b-speculator.eagle3"),
    Published("eagle3", "gpt_oss", "gpt-oss-120b", "lmsys/EAGLE3-gpt-oss-120b-bf16"),
)
SIBLINGS = (
    Sibling(r"SmolLM2-", (49152,), _HAS_RUN, 0.135e9),
    Sibling(r"Llama-3\.[123]-", (128256,), "meta-llama/Llama-3.2-1B-Instruct", 1.2e9),
    Sibling(r"Qwen2\.5-", (151936, 152064), "Qwen/Qwen2.5-0.5B-Instruct", 0.5e9),
    Sibling(r"Qwen3-", (151936,), "Qwen/Qwen3-0.6B", 0.6e9),
    Sibling(r"Qwen3\.[568]-", (248320,), "Qwen/Qwen3.5-0.8B", 0.8e9),
)


def published_for(target: Checkpoint) -> list[Published]:
    return [
        each
        for each in PUBLISHED
        if each.model_type == target.config.model_type
        and re.search(rf"{re.escape(each.target)}(?![a-z0-9])", target.name, re.IGNORECASE)
    ]


def suggest_drafters(options: EngineOptions, target: Checkpoint) -> Iterator[Suggestion]:
    """In the order in which to try them. It asks nothing of the hub, and ignores free memory."""
    published = published_for(target)
    yield from (_trained(each) for each in published if each.kind != "eagle3")
    if head := target.mtp_head:
        yield Suggestion(MTP, f"{KIND_NAMES[head.kind]} that comes with the model; the default")
    yield from (_trained(each) for each in published if each.kind == "eagle3")

    alone, share = _weight_bytes(options, target, None), _active_share(target)
    for sibling in SIBLINGS:
        is_related = re.search(sibling.series, target.name, re.IGNORECASE)
        # A drafter's weights are int8, so a parameter is a byte.
        is_small = sibling.parameters <= _COSTLIEST_DRAFTER * alone * share
        if is_related and is_small and target.config.vocab_size in sibling.vocab_sizes:
            note = "" if sibling.repo == _HAS_RUN else f"; {_NOT_RUN}"
            yield Suggestion(sibling.repo, f"a small model of the same series{note}")
    # Each draft token brings other experts into the target's pass, so costly drafts seldom pay.
    copy = _weight_bytes(options, target, SELF) - alone
    if share == 1 and alone >= _SMALLEST_TO_COPY and copy <= _COSTLIEST_DRAFTER * alone:
        yield Suggestion(SELF, f"an int4 copy of the model, with {copy / alone:.0%} of its size")
    default = "" if target.mtp_head else "; the default"
    yield Suggestion(LOOKUP, f"copies from the prompt and the answer, and takes no memory{default}")


def _trained(drafter: Published) -> Suggestion:
    return Suggestion(drafter.repo, f"{KIND_NAMES[drafter.kind]} for {drafter.target}; {_NOT_RUN}")


def _weight_bytes(options: EngineOptions, target: Checkpoint, draft: str | None) -> int:
    tried = replace(options, draft=draft, draft_quantize="auto", matmul="exact")
    return build_memory_model(tried, target, None, 1).weight_bytes


def _active_share(target: Checkpoint) -> float:
    """The share of the weights that one token uses."""
    mlps = (layer.mlp for layer in target.stack.layers)
    if not (router := next((mlp.router for mlp in mlps if isinstance(mlp, MoeConfig)), None)):
        return 1
    sizes = {name: math.prod(tensor.shape) for name, tensor in target.tensors.items()}
    routed = sum(size for name, size in sizes.items() if ".experts." in name)
    return 1 - routed * (1 - router.chosen / router.experts) / sum(sizes.values())
