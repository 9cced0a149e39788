"""Infers the tensors of a checkpoint from its config, where its files cannot be looked into."""

from dataclasses import replace
from pathlib import Path

from truedraft_workers.config.checkpoint import Checkpoint, DecoderConfig, TensorInfo
from truedraft_workers.config.drafter import DrafterConfig, Eagle3Config
from truedraft_workers.loader.drafter_tensors import declared_drafter, head_name
from truedraft_workers.loader.quantized_tensors import as_quantized
from truedraft_workers.loader.shapes import LM_HEAD, OWN_EMBEDDING, drafter_shapes, model_shapes
from truedraft_workers.loader.vision import with_outlined_tower
from truedraft_workers.loader.weight_files import total_bytes
from truedraft_workers.models.hf_config import Fields

NO_FILE = Path()
"""Where the tensors of an outline are."""


def outline_from_config(
    name: str, folder: Path, fields: Fields, config: DecoderConfig, drafter: DrafterConfig | None
) -> Checkpoint:
    if isinstance(drafter, Eagle3Config) and drafter.target_hidden_size != config.hidden_size:
        # It cannot share the target's embedding and LM head, which have another width.
        own = replace(drafter.vocabulary, embedding=True, head=True)
        drafter = replace(drafter, vocabulary=own)
    stored = fields.values.get("dtype") or fields.values.get("torch_dtype")
    like = TensorInfo(NO_FILE, "F32" if stored == "float32" else "BF16", ())
    shapes = drafter_shapes(config, drafter) if drafter else model_shapes(config)
    floats = {key: replace(like, shape=shape) for key, shape in shapes.items()}
    tensors = as_quantized(floats, fields)
    size = total_bytes(tensors)
    outline = Checkpoint(name, folder, config, tensors, size, drafter=drafter, is_guessed=True)
    if drafter:
        return outline
    if head := declared_drafter(fields, config):
        mtp = outline_from_config(head_name(name, head), folder, fields, head.config, head.drafter)
        outline = replace(outline, mtp_head=mtp)
    return with_outlined_tower(outline, fields, like)


def doubtful_bytes(checkpoint: Checkpoint) -> int:
    """How much of its weights may prove absent, or a copy of others, once all is downloaded."""
    if checkpoint.is_guessed:
        vision = checkpoint.vision
        return checkpoint.weight_bytes + (vision.weight_bytes if vision else 0)
    names = checkpoint.tensors.keys() & {LM_HEAD, OWN_EMBEDDING}
    return total_bytes({name: checkpoint.tensors[name] for name in names})
