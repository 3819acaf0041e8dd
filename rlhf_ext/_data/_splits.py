"""Splits of a data set: how they are named and sliced, and which files of a folder they are."""

import re
from collections.abc import Sequence
from pathlib import Path

from rlhf_ext._errors import UserValueError, require

# The split follows the last colon that is outside square brackets.
_SOURCE = re.compile(r"(?P<name>.+):(?P<split>(?:[^:\[\]]|\[[^\[\]]*\])*)")
# Words by which a file's name says that it is for training, or that it is not.
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?)|test(?:ing)?|val(?:id(?:at(?:e|ion))?)?"
    r"|dev(?:test|elopment)?|eval(?:uat(?:e|ion))?|benchmark|ood)(?:set|data|mini)?s?(?![a-z])"
    r"|(?:h[eo]ld|left)[-_ .]?(?:out|back)|unseen"
)


def name_and_split(source: str) -> tuple[str, str]:
    """Parts `NAME:SPLIT`. The name may end in `:SUBSET`, and the split in a slice."""
    if not (found := _SOURCE.fullmatch(source)):
        raise UserValueError(
            f"{source} is no file or folder, and is not NAME:SPLIT. Write a slice after the "
            "split, as in NAME:train[:100]"
        )
    return found["name"], found["split"]


def split_parts(split: str) -> list[tuple[str, str]]:
    """The name and the slice of each part of a split such as `train[:10%]+test`."""
    parts = (part.strip().partition("[") for part in split.split("+"))
    return [(name, bracket + rest) for name, bracket, rest in parts]


def row_range(within: str, count: int) -> slice:
    """Which of `count` rows a slice such as `[10%:20%]` takes, by the rules of `load_dataset`."""
    if not within:
        return slice(0, count)
    require("train", "datasets")
    from datasets import ReadInstruction

    try:
        (found,) = ReadInstruction.from_spec(f"split{within}").to_absolute({"split": count})
    except ValueError as error:
        raise UserValueError(
            f"{within} is not a slice of a split, as [:100] and [10%:20%] are"
        ) from error
    return slice(found.from_, found.to)


def files_of_split(folder: Path, names: Sequence[str], split: str) -> list[str]:
    """Picks a split's files from the `names` in a folder. A blank `split` takes all of them.

    Refuses to mix a file whose name sets it aside, such as `heldout.jsonl`, with other files.
    """
    word = re.compile(rf"(?i)(?<![a-z]){re.escape(split)}(?![a-z])" if split else "")
    picked = [name for name in names if word.search(name)]
    if split and not picked:
        raise UserValueError(f"{folder} has no split {split}: no table's name holds that word")
    kinds = {_set_aside_as(name): name for name in reversed(picked)}
    if len(kinds) > 1:
        first, *_, last = (kinds[words] for words in sorted(kinds))
        raise UserValueError(
            f"{folder} has several splits: name one, as in {folder}:SPLIT, by a word that only its "
            f"files' names have, or give one file. {last} is not read together with {first}"
        )
    return picked


def _set_aside_as(name: str) -> tuple[str, ...]:
    """The words for splits in a file's name. Empty if none of them sets the file aside."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = list(_SPLIT_WORD.finditer(spaced))
    if all(word["train"] for word in words):
        return ()
    return tuple(word[0] for word in words)
