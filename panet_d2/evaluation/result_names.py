"""Which of a dataset's images and classes the names in a results file stand for."""

import functools
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from ..data.dataset import Dataset
from ..data.locate import split_named
from ..data.names import fold

__all__ = ["classes_named", "images_named"]


def _parts(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.replace("\\", "/").split("/") if part not in ("", "."))


def images_named(names: Collection[str], dataset: Dataset) -> dict[str, list[int]]:
    """For each name that fits any, the records whose paths end with it.

    Leading folders may be another machine's, so all names shed as many as it takes for some to fit.
    Shedding name by name would take ``train/1.jpg`` for ``val/1.jpg``.
    """
    paths = [_parts(record["file_name"]) for record in dataset.records]
    ending_in = defaultdict(list)
    for position, path in enumerate(paths):
        folded = tuple(map(fold, path))
        for start in range(len(path)):
            ending_in[folded[start:]].append(position)
    split_of = functools.cache(lambda folders: split_named(Path(*folders[::-1])))  # The innermost.
    splits = [
        split_of(path[:-1]) or record.get("split")
        for path, record in zip(paths, dataset.records, strict=True)
    ]
    wanted = {name: _parts(name) for name in names}
    for shed in range(max(map(len, wanted.values()), default=0)):
        fits = {}
        for name, parts in wanted.items():
            positions = ending_in.get(tuple(map(fold, parts[shed:])), [])
            if positions and (split := split_of(parts[:-1])):
                positions = [p for p in positions if splits[p] in (None, split)]
            if positions:
                fits[name] = [p for p in positions if paths[p][-1] == parts[-1]] or positions
        if fits:
            return fits
    return {}


def classes_named(names: Collection[str], dataset: Dataset) -> dict[str, int]:
    """For each name that fits one, the dataset's class. Letter case counts only where it must."""
    nameless = not dataset.named or "object" in (*names, *dataset.classes)
    if nameless and len(names) == len(dataset.classes) == 1:
        return dict.fromkeys(names, 0)
    exact = {name: index for index, name in enumerate(dataset.classes)}
    folded: dict[str, int | None] = {}
    for name, index in exact.items():
        folded[fold(name)] = None if fold(name) in folded else index
    found = {name: exact.get(name, folded.get(fold(name.strip()))) for name in names}
    return {name: index for name, index in found.items() if index is not None}
