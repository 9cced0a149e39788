"""The names of a checkpoint's settings files. Ranks need them, and not the hub's client."""

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_SETTINGS_FILE = "tokenizer_config.json"
OPTIONAL_TOKENIZER_FILES = (
    TOKENIZER_SETTINGS_FILE,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    # Chats use no named template other than these two.
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
)
