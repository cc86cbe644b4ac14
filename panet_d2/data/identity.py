"""What an image and its labels are, whatever their files are called and wherever they lie."""

import hashlib
import json
import os
from pathlib import Path

from .dataset import Annotation, Dataset, Record

__all__ = ["image_digest", "labels_digest"]

_LENGTH = 32
_digests: dict[tuple[int | str, ...], str] = {}


def image_digest(path: str | Path) -> str:
    """A hash of the file's bytes. A process reads each file once, unless it changes."""
    stat = os.stat(path)
    # Some file systems number no inodes.
    file = stat.st_ino or str(path)
    version = (stat.st_dev, file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    if version not in _digests:
        with open(path, "rb") as content:
            _digests[version] = hashlib.file_digest(content, "sha256").hexdigest()[:_LENGTH]
    return _digests[version]


def labels_digest(dataset: Dataset, record: Record) -> str:
    """A hash of an image's objects. It ignores their order and ids, and knows classes by name."""

    def text(name: str | None, annotation: Annotation) -> str:
        fields = ("bbox", "iscrowd", "segmentation", "keypoints", "difficult")
        return json.dumps([name, *map(annotation.get, fields)], sort_keys=True, default=float)

    objects = [text(dataset.classes[a["category_id"]], a) for a in record["annotations"]]
    objects += [text(None, region) for region in record.get("ignored", ())]
    objects += [record["void"]["counts"]] if "void" in record else []
    return hashlib.sha256("\n".join(sorted(objects)).encode()).hexdigest()[:_LENGTH]
