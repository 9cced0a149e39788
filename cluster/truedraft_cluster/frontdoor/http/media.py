"""Refuses images, video and audio, and says why."""

from truedraft_cluster.frontdoor.http.errors import bad_field
from truedraft_cluster.frontdoor.http.fields import Fields, keyword

_CAUSE = (
    "this server takes no images, video or audio, "
    "and runs only the text model of a multimodal checkpoint"
)
_PART_TYPES = tuple(
    name
    for medium in ("image", "video", "audio")
    for name in (medium, f"{medium}_url", f"{medium}_embeds", f"input_{medium}")
)


def text_part_type(value: object, path: str) -> str:
    if value in _PART_TYPES:
        raise bad_field(path, f"{value!r} is not supported: {_CAUSE}", "unsupported_value")
    return keyword("text", "input_text", "output_text", "refusal")(value, path)


def refuse_media(fields: Fields, *names: str) -> None:
    for name in names:
        fields.optional(name, _nothing)


def _nothing(value: object, path: str) -> None:
    if value != []:
        raise bad_field(path, f"is not supported: {_CAUSE}", "unsupported_parameter")
