"""Checks that a drafter fits its target."""

from tokenizers import Tokenizer

from truedraft_workers.config.checkpoint import Checkpoint, DecoderConfig
from truedraft_workers.config.drafter import (
    KIND_NAMES,
    AssistantConfig,
    DFlashConfig,
    DrafterConfig,
    Eagle3Config,
)
from truedraft_workers.loader.gguf.tokenizer import PADDING
from truedraft_workers.loader.tokenizer import read_tokenizer
from truedraft_workers.models.gemma4 import assistant_mismatch
from truedraft_workers.utils.startup import SetupError


def check_pair(target: Checkpoint, draft: Checkpoint | None) -> None:
    """Refuses a drafter that cannot work with the target. Context lengths may differ."""
    if target.drafter:
        raise SetupError(
            f"{target.name} is {KIND_NAMES[target.kind]}; give it as --draft, not as --model"
        )
    if draft is None:
        return
    mismatch = (
        _size_mismatch(target.config, draft.config, draft.drafter)
        or _tap_mismatch(target.config, draft.drafter)
        if draft.drafter
        else _tokenizer_mismatch(target, draft)
    )
    if mismatch:
        raise SetupError(f"the drafter {draft.name} does not fit {target.name}: {mismatch}")


def _size_mismatch(
    target: DecoderConfig, draft: DecoderConfig, drafter: DrafterConfig
) -> str | None:
    if isinstance(drafter, AssistantConfig):
        return assistant_mismatch(target, draft, drafter)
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


def _tap_mismatch(target: DecoderConfig, drafter: DrafterConfig) -> str | None:
    layers = target.num_hidden_layers
    unnormed = isinstance(drafter, Eagle3Config) or (
        isinstance(drafter, DFlashConfig) and drafter.unnormed_taps
    )
    for tap in drafter.taps_in(layers):
        if not (0 <= tap <= layers or drafter.kind == "mtp"):
            return f"it taps layer {tap - 1}, and the target has layers 0 to {layers - 1}"
        if tap == layers and unnormed:
            return (
                f"it taps the last layer, {tap - 1}, before the final norm, which is not supported"
            )
    return None


def _tokenizer_mismatch(target: Checkpoint, draft: Checkpoint) -> str | None:
    """An id that only one tokenizer has is padding in the other model, and no conflict."""
    tokenizers = read_tokenizer(target.folder), read_tokenizer(draft.folder)
    target_tokens, draft_tokens = map(_tokens_by_id, (target, draft), tokenizers)
    for token_id in sorted(target_tokens.keys() & draft_tokens.keys()):
        differs = target_tokens[token_id] != draft_tokens[token_id]
        if differs and not _is_respelled(token_id, *tokenizers):
            return (
                f"their tokenizers differ (id {token_id} is {draft_tokens[token_id]!r} "
                f"to the drafter and {target_tokens[token_id]!r} to the target)"
            )
    return None


def _tokens_by_id(checkpoint: Checkpoint, tokenizer: Tokenizer) -> dict[int, str]:
    return {
        token_id: token
        for token, token_id in tokenizer.get_vocab().items()
        if token_id < checkpoint.config.vocab_size and not PADDING.fullmatch(token)
    }


def _is_respelled(token_id: int, *tokenizers: Tokenizer) -> bool:
    """A GGUF file has an added token as the text that it decodes to, with plain spaces."""
    texts = {each.decode([token_id], skip_special_tokens=False) for each in tokenizers}
    is_added = any(token_id in each.get_added_tokens_decoder() for each in tokenizers)
    return is_added and len({text.replace("\u2581", " ").strip(" ") for text in texts}) == 1
