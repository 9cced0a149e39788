"""Builds the drafter that a checkpoint describes."""

from truedraft_workers.checkpoint.reader import ShardReader
from truedraft_workers.checkpoint.types import Checkpoint
from truedraft_workers.drafters.base import Drafter
from truedraft_workers.drafters.dflash import DFlashDrafter
from truedraft_workers.drafters.model import ModelDrafter
from truedraft_workers.models.dflash import DFlash
from truedraft_workers.models.llama import Llama
from truedraft_workers.runner import Runner
from truedraft_workers.spec import Limits


def taps_of(draft: Checkpoint | None) -> tuple[int, ...]:
    """The target layers whose outputs the drafter reads."""
    return draft.dflash.target_layer_ids if draft and draft.dflash else ()


def load_drafter(draft: Checkpoint, reader: ShardReader, target: Runner, limits: Limits) -> Drafter:
    if draft.dflash:
        network = DFlash(reader, draft.config, draft.dflash, target.model)
        return DFlashDrafter(target.ops, network, target.tapped, limits)
    model = Llama(reader, draft.config)
    return ModelDrafter(Runner(target.ops, model, limits, ids_below=target.model.config.vocab_size))
