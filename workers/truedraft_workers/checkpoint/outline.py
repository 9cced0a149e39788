"""A checkpoint as far as planning needs it, without downloading its weights."""

from dataclasses import replace
from pathlib import Path

from truedraft_workers.checkpoint import load
from truedraft_workers.checkpoint.coded import MXFP4_BLOCK, blocks_in, fp8_block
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
from truedraft_workers.checkpoint.types import Checkpoint, DecoderConfig, Scales, TensorInfo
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
    if all((source.folder / file).is_file() for file in load.find_weight_files(source, fields)):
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
    tensors = {key: _likely_tensor(fields, key, shape) for key, shape in shapes.items()}
    return Checkpoint(name, folder, config, tensors, total_bytes(tensors), drafter=drafter)


def _likely_tensor(fields: Fields, name: str, shape: tuple[int, ...]) -> TensorInfo:
    block = fp8_block(fields)
    if block is None or len(shape) != 2 or "layers." not in name:
        stored = fields.values.get("dtype") or fields.values.get("torch_dtype")
        return TensorInfo(_NO_FILE, "F32" if stored == "float32" else "BF16", shape)
    dtype, scale_dtype = FP8, "F32"
    if ".experts." in name and fields.text("expert_dtype", "") == "fp4":
        dtype, scale_dtype, block = MXFP4, "U8", MXFP4_BLOCK
    scales = TensorInfo(_NO_FILE, scale_dtype, blocks_in(shape, block))
    return TensorInfo(_NO_FILE, dtype, shape, scales=Scales(scales, block))
