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

    An exact name wins over one that is spelt differently.
    """
    exact, loose = defaultdict(set), defaultdict(set)
    for index, names in enumerate(outputs):
        for name in [*names, ", ".join(names[:-1])] if len(names) > 2 else names:
            exact[name].add(index)
            loose[plain_name(name)].add(index)
    matched, unknown = {}, []
    for folder in sorted(set(folders)):
        wanted = class_map.get(folder, folder)
        if isinstance(wanted, int):
            found = {wanted} if 0 <= wanted < len(outputs) else set()
        else:
            found = exact.get(wanted) or loose.get(plain_name(wanted), set())
        if len(found) > 1:
            choices = "; ".join(f"{index} ({', '.join(outputs[index])})" for index in sorted(found))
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
