"""Where a checkpoint's files come from."""

from abc import ABC, abstractmethod
from pathlib import Path

from truedraft_workers.errors import SetupError
from truedraft_workers.progress import Progress, no_progress

CONFIG_FILE = "config.json"
TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_SETTINGS_FILE = "tokenizer_config.json"
OPTIONAL_TOKENIZER_FILES = (
    TOKENIZER_SETTINGS_FILE,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    # A chat is rendered by no other named template.
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
)
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
GGUF_REFUSAL = "GGUF weights are not supported; use the model's safetensors checkpoint"


def adapter_refusal(sign: str) -> SetupError:
    return SetupError(
        f"it holds a LoRA or other PEFT adapter ({sign}), which is not supported; merge it into "
        "its base model with PEFT's merge_and_unload(), and save the result in a new folder"
    )


class Source(ABC):
    folder: Path
    """Holds every file that has been fetched, `config.json` first of all."""

    @abstractmethod
    def has(self, filename: str) -> bool:
        """Whether `fetch` would find the file. Downloads nothing."""

    @abstractmethod
    def fetch(self, filename: str, progress: Progress = no_progress) -> Path | None:
        """The file, in `folder`, or None if the checkpoint lacks it."""

    @abstractmethod
    def missing(self, what: str) -> SetupError:
        """The error for something that the checkpoint needs and lacks."""

    def require(self, filename: str, progress: Progress = no_progress) -> Path:
        path = self.fetch(filename, progress)
        if path is None:
            raise self.missing(filename)
        return path

    def refuse_adapter(self) -> None:
        """transformers would apply it, so the weights alone are not the model that is meant."""
        for filename in filter(self.has, ADAPTER_FILES):
            raise adapter_refusal(filename)


class FolderSource(Source):
    def __init__(self, folder: Path) -> None:
        # Absolute, because ranks do not share this process's working directory.
        self.folder = folder.resolve()
        self.refuse_adapter()
        self.require(CONFIG_FILE)

    def has(self, filename: str) -> bool:
        return (self.folder / filename).is_file()

    def fetch(self, filename: str, progress: Progress = no_progress) -> Path | None:
        return self.folder / filename if self.has(filename) else None

    def missing(self, what: str) -> SetupError:
        if any(self.folder.glob("*.gguf")) and not any(self.folder.glob("*.safetensors")):
            return SetupError(GGUF_REFUSAL)
        return SetupError(f"the folder has no {what}")
