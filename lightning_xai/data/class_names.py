"""Which of a model's outputs a folder's name stands for."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping


def plain_name(name: str) -> str:
    """A name without what people spell as they please: case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def match_outputs(
    folders: Iterable[str], outputs: list[list[str]], class_map: Mapping[str, int | str], where: str
) -> dict[str, int]:
    """The output of each folder, given the names that each output goes by. Never a guess.

    An output's first name wins over another's synonym, and an exact spelling over a different one.
    """
    exact, first, other = defaultdict(set), defaultdict(set), defaultdict(set)
    for index, names in enumerate(outputs):
        exact[names[0]].add(index)
        first[plain_name(names[0])].add(index)
        for name in names[1:]:
            other[plain_name(name)].add(index)
    matched, unknown = {}, []
    for folder in sorted(set(folders)):
        wanted = class_map.get(folder, folder)
        if isinstance(wanted, int):
            found = {wanted} if 0 <= wanted < len(outputs) else set()
        else:
            found = exact[wanted] or first[plain_name(wanted)] or other[plain_name(wanted)]
        if len(found) > 1:
            choices = "; ".join(f"{index} ({outputs[index][-1]})" for index in sorted(found))
            raise ValueError(
                f"The folder {folder!r} in {where} could be any of the model's outputs {choices}. "
                f"Say which, as in class_map={{{folder!r}: {min(found)}}}."
            )
        if found:
            (matched[folder],) = found
        else:
            unknown.append(folder)
    if unknown:
        raise ValueError(
            f"{len(unknown)} folder(s) in {where}, such as {unknown[:5]}, name none of the model's "
            f"{len(outputs)} classes, such as {[names[0] for names in outputs[:5]]}. Rename them, or map "
            "each to an output's name or number with `class_map`. To learn new classes, `fit` on them; to "
            "audit on classes that the model lacks, list their folder under `novel`."
        )
    return matched
