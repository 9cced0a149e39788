"""Chooses among the GGUF files of a repository or a folder, going by their names alone."""

import re
from collections.abc import Collection, Iterable

from truedraft_workers.utils.startup import SetupError

_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_TAG = re.compile(
    r"(?<![A-Z\d])(?:UD-)?(?:[IT]?Q\d|B?FP?(?:16|32)|(?:MX|NV)FP4)(?:_[A-Z\d]{1,3})*(?![A-Z\d])"
)
_DRAFTER = re.compile(
    r"(^|/)MTP[-_/]|(?<![A-Z\d])(EAGLE-?3|DFLASH2?|DSPARK)(?![A-Z\d])"
    r"|GEMMA-?4(?![\dB])[^/]*[-_.]ASSISTANT(?![A-Z\d])"
)
_MENTIONS_MTP = re.compile(r"(?<![A-Z\d])MTP(?![A-Z\d])")
_MOST_LISTED = 40


def is_gguf(filename: str) -> bool:
    return filename.lower().endswith(".gguf")


def parts_of(filename: str) -> list[str]:
    """All the files of a split model, given any one of them."""
    match = _PART.fullmatch(filename)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return [filename]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{part:05}-of-{count}{suffix}" for part in range(1, int(count) + 1)]


def choose_file(filenames: Iterable[str], selector: str | None, as_drafter: bool) -> str:
    """`selector` is a file's name, a tag such as Q4_K_M, or other words of a name, in any case."""
    models = sorted({_first_part(name) for name in filenames if is_gguf(name)})
    if selector and is_gguf(selector):
        if found := _named(models, _first_part(selector)):
            return _only(found, selector)
        raise SetupError(f"it has no file {selector}; it has {_listed(models)}")
    groups = _candidates(models, as_drafter)
    if not groups:
        hint = "; give a drafter as --draft" if _candidates(models, as_drafter=True) else ""
        raise SetupError(f"it holds no model, only {_listed(models)}{hint}")
    if selector is None:
        for tag in _DEFAULT_TAGS:
            if found := _matching(groups[0], tag):
                return _only(found, tag)
        return groups[0][0]
    for group in groups:
        if found := _matching(group, selector.upper()):
            return _only(found, selector)
    tags = sorted({_tag_of(name) or name for group in groups for name in group})
    raise SetupError(f"it has no GGUF file with the tag {selector}; it has {_listed(tags)}")


def _first_part(filename: str) -> str:
    return _PART.sub(r"\1-00001-of-\3\4", filename) if _PART.fullmatch(filename) else filename


def _tag_of(filename: str) -> str | None:
    """The last one counts, since a name such as `x-BF16-Q4_0` starts with what was quantized."""
    tags: list[str] = _TAG.findall(filename.upper())
    return tags[-1] if tags else None


def _candidates(models: list[str], as_drafter: bool) -> list[list[str]]:
    """The groups of files that could be meant, the likeliest first."""
    plain: list[str] = []
    with_mtp: list[str] = []
    drafters: list[str] = []
    doubtful: list[str] = []
    for name in models:
        upper = name.upper()
        if _DRAFTER.search(upper):
            drafters.append(name)
        elif "MMPROJ" in upper:
            continue
        elif "IMATRIX" in upper and not _tag_of(name):
            doubtful.append(name)
        else:
            # In the middle of a name, MTP can mean a head alone or a target that includes one.
            (with_mtp if _MENTIONS_MTP.search(upper) else plain).append(name)
    groups = [drafters, with_mtp, plain] if as_drafter else [plain, with_mtp]
    return [group for group in (*groups, doubtful) if group]


def _named(models: list[str], filename: str) -> list[str]:
    if filename in models:
        return [filename]
    return [name for name in models if f"/{name}".lower().endswith(f"/{filename}".lower())]


def _matching(models: list[str], selector: str) -> list[str]:
    if _TAG.fullmatch(selector):
        exact = [name for name in models if _tag_of(name) == selector]
        return exact or [name for name in models if _tag_of(name) == f"UD-{selector}"]
    words = re.compile(rf"(?<![^-./]){re.escape(selector)}[-./]")
    return [name for name in models if words.search(name.upper())]


def _only(found: list[str], selector: str) -> str:
    # Some repositories have a model both whole and in parts.
    whole = {name for name in found if not _PART.fullmatch(name)}
    found = [name for name in found if name in whole or _PART.sub(r"\1\4", name) not in whole]
    if len(found) > 1:
        raise SetupError(f"several files fit {selector}, so name one of them: {_listed(found)}")
    return found[0]


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(list(names)[:_MOST_LISTED]) + more
