"""The files to predict on, each with a name and an id that no other has."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .formats import coco_files
from .formats.coco import listed_image_ids
from .images import is_image, list_files

__all__ = ["Input", "gather_inputs"]


@dataclass
class Input:
    path: Path
    name: str  # the path below the folder that all inputs share
    stem: str  # the name without its extension, unless that would equal another's
    image_id: int | str


def gather_inputs(sources: Sequence[Path], output: Path) -> list[Input]:
    """Files as given and folders at any depth, less what an earlier run wrote to ``output``."""
    paths: dict[Path, None] = {}
    folders = []
    written = [Path(os.path.abspath(output / name)) for name in ("overlays", "label_maps")]
    for source in (Path(os.path.abspath(source)) for source in sources):
        if not source.exists():
            raise ValueError(f"No such file or folder: {source}")
        if any(map(source.is_relative_to, written)):
            raise ValueError(
                f"The outputs in {output} would overwrite {source}; choose another folder"
            )
        folders.append(source if source.is_dir() else source.parent)
        found = filter(is_image, list_files(source)) if source.is_dir() else [source]
        paths |= {path: None for path in found if not any(map(path.is_relative_to, written))}
    if not paths:
        raise ValueError(f"No images in {', '.join(map(str, sources))}")
    root = os.path.commonpath(folders)
    # Where the images belong to a COCO dataset, its ids make the results comparable with it.
    known: dict[str, int | str] = {}
    for annotation_file in (
        file for folder in dict.fromkeys(folders) for file in coco_files(folder)
    ):
        known |= listed_image_ids(annotation_file)
    ids = [known.get(str(path), -1) for path in paths]
    if -1 in ids or len(set(ids)) < len(ids):
        ids = list(range(1, len(paths) + 1))
    names = [path.relative_to(root) for path in paths]
    stems = Counter(name.with_suffix("").as_posix().casefold() for name in names)
    inputs = []
    for path, name, image_id in zip(paths, names, ids, strict=True):
        stem = name.with_suffix("").as_posix()
        unique = (
            stem
            if stems[stem.casefold()] == 1 and not name.with_suffix("").suffix
            else name.as_posix()
        )
        inputs.append(Input(path, name.as_posix(), unique, image_id))
    return inputs
