"""GeoJSON as QuPath exports it: one file an image, in pixels from the top left corner."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from ...files import has_pattern, read_json
from ..builder import DatasetBuilder
from ..dataset import Dataset, Record
from ..inventory import Inventory
from .drawn import IGNORED, Drawing, Shape, even_odd
from .listed import labelled_images

__all__ = ["is_geojson", "read_geojson"]

_MARK = r"[-_. ]*(annotations?|detections?|objects|cells|nuclei|labels?)$"
_DETECTIONS = ("detection", "cell", "PathDetectionObject", "PathCellObject")
_REGIONS = ("root", "tile", "tmaCore", "tma_core", "PathRootObject", "PathTileObject")


def is_geojson(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix not in (".json", ".geojson"):
        return False
    # QuPath writes a bare, empty list for an image without objects.
    pattern = rb'"type"\s*:\s*"Feature(Collection)?"' + rb"|^\W*\[\s*\]" * (suffix == ".geojson")
    return has_pattern(path, pattern)


def read_geojson(source: Path, files: list[Path], inventory: Inventory) -> Dataset:
    builder = DatasetBuilder(source, inventory)
    drawing = Drawing(builder, source if source.is_dir() else source.parent)
    # A damaged .geojson is a fault, and no mere stranger in the folder.
    labels = [path for path in files if path.suffix.lower() == ".geojson" or is_geojson(path)]
    for record, path in labelled_images(builder, labels, files, _MARK):
        with builder.reading(path):
            content = read_json(path)
            if isinstance(content, dict):
                if content.get("crs"):
                    raise ValueError("its coordinates are on a map, and must be in pixels")
                builder.described_as(content.get("description"))
                content = [content] if content["type"] == "Feature" else content["features"]
            if not isinstance(content, list):
                raise ValueError("it has no list of features")
            drawing.add(record, _shapes(drawing, content, record, path.name))
    return drawing.finish()


def _shapes(drawing: Drawing, features: list, record: Record, name: str) -> Iterator[Shape]:
    builder, read = drawing.builder, []
    for number, feature in enumerate(features, start=1):
        where = f"{name}, feature {number}"
        with builder.reading(where, objects=1):
            properties = feature.get("properties") or {}
            # Each of these is where some version of QuPath says what kind of object it is.
            kinds = properties.get("objectType"), properties.get("object_type"), feature.get("id")
            kind = next(filter(None, kinds), None)
            polygons = list(_polygons(feature["geometry"]))
            if not polygons:
                drawing.leave_out(where)
                continue
            if feature.get("nucleusGeometry"):
                builder.report("note", "Cells were read by their outlines, not their nuclei", where)
            read.append((where, kind, _label(properties), polygons))
    centres = [polygons[0][0].mean(0) for _, kind, _, polygons in read if kind in _DETECTIONS]
    detections = np.reshape(centres, (-1, 2))
    for where, kind, label, polygons in read:
        with builder.reading(where, objects=1):
            is_region = kind in _REGIONS or label == "Region*"
            if label != IGNORED and kind not in _DETECTIONS and centres:
                outlines = (shapely.Polygon(polygon[0]) for polygon in polygons)
                is_region |= any(shapely.contains_xy(o, detections).any() for o in outlines)
            if is_region:
                message = "Regions, such as the annotations that detections lie in, were left out"
                builder.report("note", message, where, objects=1)
            else:
                holed = any(polygon[1:] for polygon in polygons)
                for polygon in polygons:
                    mask = even_odd(polygon, record) if holed else polygon[0].ravel().tolist()
                    yield Shape(label, where, mask=mask, group=where)


def _polygons(geometry: dict | None) -> Iterator[list[np.ndarray]]:
    """Each is its outline and then its holes, without the point that closes a ring."""
    kind = geometry and geometry["type"]
    if geometry and kind == "GeometryCollection":
        for inner in geometry["geometries"]:
            yield from _polygons(inner)
    elif geometry and kind in ("Polygon", "MultiPolygon"):
        polygons = [geometry["coordinates"]] if kind == "Polygon" else geometry["coordinates"]
        for polygon in filter(None, polygons):
            rings = [np.array(ring, float)[:, :2] for ring in polygon]
            yield [
                ring[:-1] if ring[1:].size and (ring[0] == ring[-1]).all() else ring
                for ring in rings
            ]
    elif kind not in (None, "Point", "MultiPoint", "LineString", "MultiLineString"):
        raise ValueError(f"{kind!r} is no geometry of GeoJSON's")


def _label(properties: dict) -> Any:
    """QuPath's class; or in another tool's file, a property that is named as one."""
    label = properties.get("classification")
    if isinstance(label, dict):
        label = ": ".join(label["names"]) if "names" in label else label.get("name")
    named = (properties.get(key) for key in ("class", "label", "category"))
    label = next((name for name in (label, *named) if name is not None), None)
    return IGNORED if label == "Ignore*" else label
