"""Prompt encoders over published tokenizers and small ones, and a short way to write chats."""

from functools import cache

from huggingface_hub import hf_hub_download

from tests.support.scripted import ScriptedReplica
from tests.support.vocabularies import PUBLISHED, tokenizer_folder
from truedraft_cluster.frontend.input_processor import InputProcessor
from truedraft_cluster.frontend.tokenizer import PromptEncoder
from truedraft_cluster.protocol.request import Chat, GenerationRequest, Message, ToolCall
from truedraft_cluster.structured.detect import detect_formats
from truedraft_workers.config.checkpoint import GenerationConfig
from truedraft_workers.loader.tokenizer import load_tokenizer

# As Qwen's does, it shows only the reasoning that follows the user's last message.
FORGETFUL = (
    "{% for m in messages %}[{{ m.role }}]"
    "{% if 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "{{ m.reasoning_content }}{% endif %}{{ m.content }}{% endfor %}[assistant]"
)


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


@cache
def _processor(tokenizer):
    formats = detect_formats(tokenizer, "auto", "auto")
    defaults = GenerationConfig(eos_token_ids=frozenset({tokenizer.eos_token_id}))
    info = ScriptedReplica(context_length=2**16).info
    return InputProcessor(tokenizer, len(tokenizer), formats, defaults, info, None, None, True)


def prepared(tokenizer, chat, **options):
    return _processor(tokenizer).process(GenerationRequest(chat, **options), ("id",), 0)


def processed(tokenizer, chat, **options):
    """The `EngineRequest` that a chat becomes."""
    return prepared(tokenizer, chat, **options).choices[0]


def system(content):
    return Message("system", content)


def user(content):
    return Message("user", content)


def assistant(content="", *arguments, id_="call_1", **fields):
    calls = [ToolCall(id_ + "x" * n, "weather", text) for n, text in enumerate(arguments)]
    return Message("assistant", content, tool_calls=calls, **fields)


def result(content, id_="call_1"):
    return Message("tool", content, tool_call_id=id_)


def agent_turns():
    """The messages of each request that a coding agent sends, over two of its user's tasks."""
    messages = [Message("developer", "Be brief."), system("Use tools."), user("In /a."), user("Hi")]
    for more in (
        [assistant("", '{"city":"Oslo","at":1.50}', reasoning="So."), result("Rain")],
        [assistant("Wait.", "{}", '{"é": []}', id_="b"), result("1", "b"), result("2", "bx")],
        [assistant("It rains.", reasoning="Done."), Message("developer", "In /b."), user("More")],
        [assistant("", "{}", id_="c", reasoning="Again."), result("Sun", "c"), user("Stop")],
    ):
        yield messages
        messages = messages + more
    yield messages
