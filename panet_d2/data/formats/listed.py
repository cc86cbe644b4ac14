"""The images of an annotation file that is for many, and of label files that are each for one."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...progress import progress_bar
from ..builder import DatasetBuilder
from ..dataset import Record
from ..images import is_image
from ..inventory import Inventory
from ..names import fold
from ..pairing import folded_stem, pair_by_name
from ..partition import Partition, split_word

__all__ = ["labelled_images", "listed_splits_of"]


def listed_splits_of(
    files: list[str], path: Path, split: str | None, inventory: Inventory
) -> list[str]:
    """The split of each image that the file at ``path`` lists, or "" for none.

    The images that lie among them must from now on be accounted for too.

    Args:
        split: that of the whole file, if it has one.
    """
    folders = sorted(filter(os.path.isdir, {file.rpartition("/")[0] for file in files}))
    known = set(files)
    for folder in folders:
        beside = (f"{folder}/{name}" for name in sorted(os.listdir(folder)) if name[0] != ".")
        inventory.expect(file for file in beside if file in known or is_image(Path(file)))
    if split is not None or split_word(path.stem):
        return [split or ""] * len(files)
    partition = Partition(os.path.commonpath(folders), files) if folders[1:] else Partition()
    return [partition.split_of(file) or inventory.partition.listed.get(file, "") for file in files]


def labelled_images(
    builder: DatasetBuilder, labels: Sequence[Path], files: Sequence[Path], mark: str
) -> Iterator[tuple[Record, Path]]:
    """Add the image of each label file, and give its record with that file.

    Args:
        mark: a pattern for what a label file's name may have beyond its image's.
    """

    def unmarked(path: Path) -> str:
        return re.sub(mark, "", folded_stem(path), count=1)

    images = list(filter(is_image, files))
    found = pair_by_name(
        labels,
        images,
        (unmarked, folded_stem),
        (unmarked, lambda image: fold(image.name)),
        (unmarked, lambda image: folded_stem(image).removesuffix(".ome")),
    )
    # A name such as RoiSet.zip says nothing, so it is for the one image of its folder.
    in_folder = defaultdict(list)
    for image in images:
        in_folder[image.parent].append(image)
    found |= {p: in_folder[p.parent] for p in labels if p not in found and not unmarked(p)}
    claims = Counter(fitting[0] for fitting in found.values() if len(fitting) == 1)
    for path in progress_bar(labels, "label files"):
        candidates = found.get(path) or [path.with_name(f"{unmarked(path) or path.stem}.tif")]
        if candidates[1:]:
            names = " or ".join(image.name for image in candidates[:5])
            builder.bad_image("Label files that may be for several images", path, cause=names)
        elif claims[candidates[0]] > 1:
            builder.bad_image(
                "Images with several label files", candidates[0], path, cause=path.name
            )
        else:
            yield builder.add_image(candidates[0], path), path
