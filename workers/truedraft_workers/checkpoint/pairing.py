"""Whether a checkpoint can be served, and whether a drafter fits it."""

from truedraft_workers.checkpoint.drafter_types import (
    KIND_NAMES,
    DFlashConfig,
    DrafterConfig,
    Eagle3Config,
    MtpConfig,
)
from truedraft_workers.checkpoint.tokenizer import read_tokenizer
from truedraft_workers.checkpoint.types import Checkpoint, DecoderConfig
from truedraft_workers.errors import SetupError

CANNOT_DRAFT = (
    "a model with recurrent layers cannot draft; use --draft mtp or lookup, or a DFlash drafter"
)


def check_pair(target: Checkpoint, draft: Checkpoint | None) -> None:
    """Context lengths may differ: a drafter only ever changes speed."""
    if target.drafter:
        raise SetupError(
            f"{target.name} is {KIND_NAMES[target.kind]}; give it as --draft, not as --model"
        )
    if draft is None:
        return
    if draft.stack.is_recurrent:
        raise SetupError(f"{draft.name} cannot be a drafter: {CANNOT_DRAFT}")
    misfit = (
        _size_misfit(target.config, draft.config, draft.drafter)
        or _tap_misfit(target.config, draft.drafter)
        if draft.drafter
        else _tokenizer_misfit(target, draft)
    )
    if misfit:
        raise SetupError(f"the drafter {draft.name} does not fit {target.name}: {misfit}")


def _size_misfit(target: DecoderConfig, draft: DecoderConfig, drafter: DrafterConfig) -> str | None:
    tapped = drafter.target_hidden_size if isinstance(drafter, Eagle3Config) else draft.hidden_size
    sizes = [
        ("hidden size", tapped, target.hidden_size),
        ("vocabulary size", draft.vocab_size, target.vocab_size),
    ]
    if not (drafter.vocabulary.embedding and drafter.vocabulary.head):
        sizes.append(("hidden size", draft.hidden_size, target.hidden_size))
    if isinstance(drafter, DFlashConfig):
        sizes.append(("layer count", drafter.num_target_layers or 0, target.num_hidden_layers))
    for what, wanted, found in sizes:
        if wanted and wanted != found:
            return f"it needs a target with {what} {wanted}, not {found}"
    if isinstance(drafter, DFlashConfig) and drafter.mask_token_id >= target.vocab_size:
        return (
            f"its mask token {drafter.mask_token_id} is outside "
            f"the vocabulary of {target.vocab_size}"
        )
    return None


def _tap_misfit(target: DecoderConfig, drafter: DrafterConfig) -> str | None:
    layers = target.num_hidden_layers
    unnormed = isinstance(drafter, Eagle3Config) or (
        isinstance(drafter, DFlashConfig) and drafter.unnormed_taps
    )
    for tap in drafter.taps_in(layers):
        if not (0 <= tap <= layers or isinstance(drafter, MtpConfig)):
            return f"it taps layer {tap - 1}, and the target has layers 0 to {layers - 1}"
        if tap == layers and unnormed:
            return (
                f"it taps the last layer, {tap - 1}, before the final norm, which is not supported"
            )
    return None


def _tokenizer_misfit(target: Checkpoint, draft: Checkpoint) -> str | None:
    """An id that only one side uses is padding to the other, so it is no conflict."""
    target_tokens, draft_tokens = _tokens_by_id(target), _tokens_by_id(draft)
    for token_id in sorted(target_tokens.keys() & draft_tokens.keys()):
        if target_tokens[token_id] != draft_tokens[token_id]:
            return (
                f"their tokenizers differ (id {token_id} is {draft_tokens[token_id]!r} "
                f"to the drafter and {target_tokens[token_id]!r} to the target)"
            )
    return None


def _tokens_by_id(checkpoint: Checkpoint) -> dict[int, str]:
    vocabulary = read_tokenizer(checkpoint.folder).get_vocab()
    return {
        token_id: token
        for token, token_id in vocabulary.items()
        if token_id < checkpoint.config.vocab_size
    }
