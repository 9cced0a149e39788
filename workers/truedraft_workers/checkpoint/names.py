"""From the tensors in a model's files to those that its parts call for."""

import re
from dataclasses import replace

from truedraft_workers.checkpoint.families.base import Family
from truedraft_workers.checkpoint.tensors import Tensors, stored_bytes
from truedraft_workers.checkpoint.types import TensorInfo
from truedraft_workers.errors import SetupError

_OTHER_SENSES = re.compile(r"(model\.)?(visual|vision_\w+|audio_\w+)\.")
_TEXT_MODEL = (r"^model\.language_model\.", "model.")
_ALL_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(_scale_inv)?")


def under_our_names(stored: Tensors, family: Family) -> Tensors:
    """Leaves out the towers for images and sound, and gives each expert tensors of its own."""
    rules = [(re.compile(pattern), new) for pattern, new in (_TEXT_MODEL, *family.renames)]
    tensors: Tensors = {}
    for name, tensor in stored.items():
        if _OTHER_SENSES.match(name):
            continue
        for pattern, new in rules:
            name = pattern.sub(new, name)
        for own_name, own in _by_expert(name, tensor).items():
            if other := tensors.get(own_name):
                raise SetupError(f"{other.stored_as} and {own.stored_as} are the same weights")
            tensors[own_name] = own
    return tensors


def _by_expert(name: str, tensor: TensorInfo) -> Tensors:
    fused = _ALL_EXPERTS.fullmatch(name)
    if not fused or len(tensor.shape) != 3:
        return {name: tensor}
    module, matrix, suffix = fused.groups("")
    kinds = ("gate_proj", "up_proj") if matrix == "gate_up_proj" else (matrix,)
    experts, rows, columns = tensor.shape
    if rows % len(kinds):
        raise SetupError(f"{tensor.stored_as} has {rows} rows an expert, which cannot be halved")
    piece = replace(tensor, shape=(rows // len(kinds), columns))
    names = [
        f"{module}.{index}.{kind}.weight{suffix}" for index in range(experts) for kind in kinds
    ]
    return {
        own: replace(piece, offset=tensor.offset + place * stored_bytes(piece))
        for place, own in enumerate(names)
    }
