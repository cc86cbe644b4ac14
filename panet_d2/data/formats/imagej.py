"""ImageJ's regions of interest: a zip of ``.roi`` files for each image, or one such file."""

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from roifile import ROI_OPTIONS, ROI_SUBTYPE, ROI_TYPE, ImagejRoi

from ...files import read_bytes
from ..archives import is_zip, opened_zip
from ..builder import DatasetBuilder
from ..dataset import Dataset, Record
from ..inventory import Inventory
from ..names import fold
from .class_list import listed_names
from .drawn import Drawing, Shape, ellipse, even_odd, placed
from .listed import labelled_images

__all__ = ["is_imagej", "read_imagej"]

_MARK = r"[-_. ]*(roi[-_ ]?set|rois?)$|^(roi[-_ ]?set|rois?)[-_. ]+"
_AREAS = (ROI_TYPE.POLYGON, ROI_TYPE.RECT, ROI_TYPE.OVAL, ROI_TYPE.FREEHAND, ROI_TYPE.TRACED)
_OVERLAYS = (ROI_SUBTYPE.TEXT, ROI_SUBTYPE.ARROW, ROI_SUBTYPE.IMAGE)
_LARGEST_ROI = 2**26  # bytes


def is_imagej(path: Path) -> bool:
    if path.suffix.lower() != ".zip" or not is_zip(path):
        return path.suffix.lower() == ".roi"
    try:
        with opened_zip(path) as (_, members):
            return bool(members) and all(name.lower().endswith(".roi") for name in members)
    except ValueError:
        return bool(re.search(_MARK, fold(path.stem)))  # The reader names the damage.


def read_imagej(source: Path, files: list[Path], inventory: Inventory) -> Dataset:
    builder = DatasetBuilder(source, inventory)
    folder = source if source.is_dir() else source.parent
    drawing, classes = Drawing(builder, folder), listed_names(folder, inventory)
    for record, path in labelled_images(builder, list(filter(is_imagej, files)), files, _MARK):
        with builder.reading(path):
            drawing.add(record, _shapes(drawing, path, record, classes))
    return drawing.finish()


def _contents(path: Path) -> Iterator[tuple[str, bytes]]:
    if path.suffix.lower() == ".roi":
        yield path.name, read_bytes(path)
        return
    with opened_zip(path) as (archive, members):
        for name, member in members.items():
            if member.file_size > _LARGEST_ROI:
                raise ValueError(f"{name} is too large to be a ROI")
            yield f"{path.name}, {name}", archive.read(member)


def _shapes(drawing: Drawing, path: Path, record: Record, classes: list[str]) -> Iterator[Shape]:
    planes = set()
    for where, content in _contents(path):
        with drawing.builder.reading(where, objects=1):
            try:
                roi = ImagejRoi.frombytes(content)
                rings = roi.coordinates(multi=True)
            except (RuntimeError, struct.error) as error:
                raise ValueError(f"it is damaged, or has curves: {error}") from error
            if roi.roitype not in _AREAS or roi.subtype in _OVERLAYS:
                drawing.leave_out(where)
                continue
            planes.add((roi.z_position or 1, roi.t_position or 1))
            if roi.options & ROI_OPTIONS.SPLINE_FIT:
                drawing.builder.report("note", "Splines were read as polygons", where)
            if not classes and re.search(r"[^\W\d_]", roi.name):
                message = "The names of ROIs are classes only if a classes.txt lists them"
                drawing.builder.report("note", message, f"{where} ({roi.name})")
            yield Shape(_label(roi, classes), where, mask=_mask(roi, list(rings), record))
    if len(planes) > 1:
        raise ValueError("its ROIs are on several slices, and a labelled image must be one frame")


def _label(roi: ImagejRoi, classes: list[str]) -> str | None:
    """The listed class that its name begins with, or that has its group's number."""
    if len(classes) <= 1:
        return f"group {roi.group}" if roi.group and not classes else None
    if named := [name for name in classes if fold(roi.name).startswith(fold(name))]:
        return max(named, key=len)
    if not 0 < roi.group <= len(classes):
        raise ValueError(f"neither its name, {roi.name!r}, nor its group gives one of the classes")
    return classes[roi.group - 1]


def _mask(roi: ImagejRoi, rings: list[np.ndarray], record: Record) -> Any:
    if roi.composite:
        return even_odd(rings, record)
    points = rings[0].astype(float)
    if roi.roitype == ROI_TYPE.OVAL:  # roifile's outline of it is coarse.
        near, far = points.min(0), points.max(0)
        return ellipse((near + far) / 2, (far - near) / 2)
    if _is_chain_of_pixels(roi) and record["height"]:
        patch = np.zeros((roi.bottom - roi.top, roi.right - roi.left), np.uint8)
        cv2.fillPoly(patch, [(points - [roi.left, roi.top]).astype(np.int32)], [1])
        return placed(patch.view(bool), roi.left, roi.top, record["height"], record["width"])
    return points.ravel().tolist()


def _is_chain_of_pixels(roi: ImagejRoi) -> bool:
    """Cellpose lists the pixels along an object's edge, where ImageJ runs round the outside."""
    points = roi.integer_coordinates
    if points is None or not len(points) or roi.subpixel_coordinates is not None:
        return False
    includes_far_edge = (points.max(0) + 1 == [roi.right - roi.left, roi.bottom - roi.top]).all()
    return includes_far_edge and np.abs(points - np.roll(points, 1, 0)).max() <= 1
