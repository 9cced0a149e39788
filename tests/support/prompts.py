"""Prompt encoders over published tokenizers and small ones, and a short way to write chats."""

from functools import cache

from huggingface_hub import hf_hub_download

from tests.support.vocabularies import PUBLISHED, tokenizer_folder
from truedraft_cluster.frontend.tokenizer import PromptEncoder
from truedraft_cluster.protocol.request import Chat, Message, ToolCall
from truedraft_workers.loader.tokenizer import load_tokenizer


class Prompter:
    def __init__(self, tokenizer, tool_format=None):
        self.tokenizer, self.backend = tokenizer, tokenizer.backend_tokenizer
        size = self.backend.get_vocab_size()
        self.encoder = PromptEncoder(tokenizer, size, 2**20, tool_format=tool_format)

    def encode(self, *messages, **chat):
        return self.encoder.encode(Chat(messages, **chat))

    def ids(self, *messages, **chat):
        return list(self.encode(*messages, **chat).ids)

    def text(self, *messages, **chat):
        return self.backend.decode(self.ids(*messages, **chat), skip_special_tokens=False)

    def added(self, *messages, **chat):
        """The added tokens of the prompt, in order."""
        added = self.backend.get_added_tokens_decoder()
        return [added[id_].content for id_ in self.ids(*messages, **chat) if id_ in added]

    def unguarded(self, *messages, **variables):
        """The ids of the template's text as transformers renders it."""
        turns = [{"role": message.role, "content": message.content} for message in messages]
        text = self.tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=True, **variables
        )
        return self.backend.encode(text, add_special_tokens=False).ids


@cache
def published(name):
    if name == "smollm3":
        hf_hub_download(PUBLISHED[name], "chat_template.jinja")
    return Prompter(load_tokenizer(tokenizer_folder(name, None)))


def system(content):
    return Message("system", content)


def user(content):
    return Message("user", content)


def assistant(content="", *arguments, id_="call_1", **fields):
    calls = [ToolCall(id_ + "x" * n, "weather", text) for n, text in enumerate(arguments)]
    return Message("assistant", content, tool_calls=calls, **fields)


def result(content, id_="call_1"):
    return Message("tool", content, tool_call_id=id_)
