"""Checks a model's tokenizer and chat template, which needs none of its weights."""

import logging

from transformers import PreTrainedTokenizerFast

from truedraft_cluster.frontend.chat_template import ChatTemplate, load_chat_tokenizer
from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.utils.startup import SetupError

logger = logging.getLogger(__name__)


def chat_obstacle(tokenizer: PreTrainedTokenizerFast) -> str | None:
    """Why every chat would be refused. The template is parsed, and not run."""
    if not tokenizer.chat_template:
        return "the model has no chat template"
    try:
        ChatTemplate(tokenizer, False, "none")
    except InvalidRequestError as error:
        return str(error)
    return None


def check_chat(target: Checkpoint, template: str | None, needs_chat: bool) -> None:
    """A model whose template is missing or broken can still answer raw prompts."""
    tokenizer = load_chat_tokenizer(target, template)
    obstacle = chat_obstacle(tokenizer)
    if obstacle and needs_chat:
        raise SetupError(f"{target.name}: {obstacle}; use generate or parity with --raw")
    if obstacle and tokenizer.chat_template:
        logger.warning("%s; only raw prompts will work without --chat-template", obstacle)
