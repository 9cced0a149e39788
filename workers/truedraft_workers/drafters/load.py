"""Builds the drafter that a checkpoint describes."""

from truedraft_workers.checkpoint.drafter_types import Eagle3Config, MtpConfig
from truedraft_workers.checkpoint.reader import ShardReader
from truedraft_workers.drafters.base import Drafter
from truedraft_workers.drafters.chain import ChainDrafter
from truedraft_workers.drafters.dflash import block_drafter
from truedraft_workers.drafters.model import ModelDrafter, SelfDrafter, with_room_to_catch_up
from truedraft_workers.models.decoder import Decoder
from truedraft_workers.models.dflash import DFlash
from truedraft_workers.models.eagle3 import Eagle3
from truedraft_workers.models.mtp import Mtp
from truedraft_workers.runner import Runner
from truedraft_workers.spec import RankSpec


def taps_of(spec: RankSpec) -> tuple[int, ...]:
    """The target's hidden states that the drafter reads."""
    return spec.draft.taps_in(spec.target.config) if spec.draft else ()


def load_drafter(spec: RankSpec, reader: ShardReader, target: Runner) -> Drafter:
    draft, limits = reader.checkpoint, spec.limits.for_drafter
    if draft.dflash:
        network = DFlash(reader, draft.dflash, target.model)
        return block_drafter(target.ops, network, target.tapped, limits)
    if isinstance(draft.drafter, MtpConfig):
        mtp = Mtp(reader, draft.drafter, target.model)
        return ChainDrafter(target.ops, mtp, target.tapped, limits)
    if isinstance(draft.drafter, Eagle3Config):
        eagle = Eagle3(reader, draft.drafter, target.model)
        return ChainDrafter(target.ops, eagle, target.tapped, limits)
    model = Decoder(reader)
    limits = with_room_to_catch_up(spec.limits if spec.drafts_itself else limits)
    if spec.drafts_itself:
        return SelfDrafter(Runner(target.ops, model, limits, cache=target.cache))
    return ModelDrafter(Runner(target.ops, model, limits, ids_below=target.model.config.vocab_size))
