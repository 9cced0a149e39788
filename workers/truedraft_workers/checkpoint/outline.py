"""A checkpoint as far as planning needs it, without downloading its weights."""

from dataclasses import replace
from pathlib import Path

from truedraft_workers.checkpoint import load
from truedraft_workers.checkpoint.coded import fp8_block
from truedraft_workers.checkpoint.config import parse_config, read_config
from truedraft_workers.checkpoint.drafter_shapes import drafter_shapes
from truedraft_workers.checkpoint.drafter_types import DrafterConfig, Eagle3Config
from truedraft_workers.checkpoint.fields import Fields
from truedraft_workers.checkpoint.mtp import declared_drafter, head_name
from truedraft_workers.checkpoint.shapes import model_shapes
from truedraft_workers.checkpoint.source import (
    OPTIONAL_TOKENIZER_FILES,
    TOKENIZER_FILE,
    FolderSource,
)
from truedraft_workers.checkpoint.tensors import FP8, MXFP4, total_bytes
from truedraft_workers.checkpoint.types import Checkpoint, DecoderConfig, TensorInfo
from truedraft_workers.errors import SetupError

_NO_FILE = Path()


def outline_checkpoint(name: str, revision: str | None) -> Checkpoint:
    """Opens it in full if its weights are on disk. Otherwise the tensors follow from the config."""
    try:
        outline = _outline(name, revision) if name.strip() else None
    except (SetupError, OSError) as error:
        raise SetupError(" ".join(f"{name}: {error}".splitlines())) from error
    return outline or load.open_checkpoint(name, revision)


def is_outline(checkpoint: Checkpoint) -> bool:
    return any(tensor.file == _NO_FILE for tensor in checkpoint.tensors.values())


def _outline(name: str, revision: str | None) -> Checkpoint | None:
    source = load.find_source(name, revision)
    if isinstance(source, FolderSource):
        return None
    fields = read_config(source.folder)
    config, drafter = parse_config(fields)
    if all((source.folder / filename).is_file() for filename in load.find_weight_files(source)):
        return None
    if not drafter:
        if load.may_be_a_drafter(source, config):
            return None
        source.require(TOKENIZER_FILE)
        for filename in OPTIONAL_TOKENIZER_FILES:
            source.fetch(filename)
    if isinstance(drafter, Eagle3Config) and drafter.target_hidden_size != config.hidden_size:
        # It could not borrow matrices of another width.
        own = replace(drafter.vocabulary, embedding=True, head=True)
        drafter = replace(drafter, vocabulary=own)
    outline = _from_config(name, source.folder, fields, config, drafter)
    if drafter or not (own_drafter := declared_drafter(fields, config)):
        return outline
    name = head_name(name, own_drafter)
    head = _from_config(name, source.folder, fields, own_drafter.config, own_drafter.drafter)
    return replace(outline, mtp_head=head)


def _from_config(
    name: str, folder: Path, fields: Fields, config: DecoderConfig, drafter: DrafterConfig | None
) -> Checkpoint:
    shapes = drafter_shapes(config, drafter) if drafter else model_shapes(config)
    tensors = {
        key: TensorInfo(_NO_FILE, _likely_dtype(fields, key, shape), shape)
        for key, shape in shapes.items()
    }
    return Checkpoint(name, folder, config, tensors, total_bytes(tensors), drafter=drafter)


def _likely_dtype(fields: Fields, tensor: str, shape: tuple[int, ...]) -> str:
    if len(shape) == 2 and "layers." in tensor and fp8_block(fields):
        return MXFP4 if ".experts." in tensor and fields.text("expert_dtype", "") == "fp4" else FP8
    stored = fields.values.get("dtype") or fields.values.get("torch_dtype")
    return "F32" if stored == "float32" else "BF16"
