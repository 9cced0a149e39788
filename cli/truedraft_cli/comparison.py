"""Finds and describes the first position at which two traced answers differ."""

from collections.abc import Mapping
from itertools import zip_longest

from truedraft import Completion


def first_difference(left: Completion, right: Completion) -> int | None:
    """The first emitted position whose token or logits differ, or that only one answer has."""
    for position, (a, b) in enumerate(zip_longest(_positions(left), _positions(right))):
        if a != b:
            return position
    return None


def _positions(completion: Completion) -> list[tuple[int, str]]:
    # Strict, because answers without traces would otherwise compare equal.
    pairs = zip(completion.token_ids, completion.trace, strict=True)
    return [(token_id, entry.digest) for token_id, entry in pairs]


def describe_position(position: int, sides: Mapping[str, Completion]) -> str:
    """A line for each side. Nine digits tell any two fp32 values apart."""
    lines = []
    for name, completion in sides.items():
        if position >= len(completion.trace):
            lines.append(f"  {name}: ended after {len(completion.trace)} tokens\n")
            continue
        entry = completion.trace[position]
        top = " and ".join(
            f"{logit:.9g} (id {token_id})"
            for token_id, logit in zip(entry.top_ids, entry.top_logits, strict=True)
        )
        lines.append(
            f"  {name}: token {entry.token_id}, top logits {top}, "
            f"margin {entry.margin:.9g}, digest {entry.digest[:12]}\n"
        )
    return "".join(lines)
