"""GeoJSON as QuPath imports it: a file beside each image, in pixels from the top left corner."""

from pathlib import Path
from typing import Any

import numpy as np
import shapely

from ...masks.rle import to_rle
from ..dataset import Annotation, Record
from .base import ShapeFileWriter, plain_numbers
from .outlines import as_geometry, trace

__all__ = ["GeoJsonWriter"]


class GeoJsonWriter(ShapeFileWriter):
    title = "GeoJSON"
    ignored_label = "Ignore*"

    def write(self, record: Record, image: Path) -> None:
        features = []
        for label, annotation in self.labelled(record, image):
            if not (geometry := self._geometry(annotation, record, image)):
                continue
            properties: dict[str, Any] = {"objectType": "annotation"}
            properties["classification"] = {"name": label}
            if "score" in annotation:
                properties["measurements"] = {"score": annotation["score"]}
            features.append({"type": "Feature", "geometry": geometry, "properties": properties})
        content = {"type": "FeatureCollection", "features": features}
        self.save(image.with_suffix(".geojson"), content)

    def _geometry(self, annotation: Annotation, record: Record, image: Path) -> dict | None:
        if "segmentation" not in annotation:
            return shapely.box(*annotation["bbox"]).__geo_interface__
        if not (parts := self.parts(annotation, record, image)):
            return None
        # People draw outlines that cross themselves and parts that overlap, which GeoJSON forbids.
        if (
            isinstance(drawn := annotation["segmentation"], list)
            and not as_geometry(parts).is_valid
        ):
            parts = trace(to_rle(drawn, record["height"], record["width"]))
            if not parts:
                self.leave_out_empty(image)
                return None
        polygons = [[_closed(ring, hole=n > 0) for n, ring in enumerate(part)] for part in parts]
        if polygons[1:]:
            return {"type": "MultiPolygon", "coordinates": polygons}
        return {"type": "Polygon", "coordinates": polygons[0]}


def _closed(ring: np.ndarray, *, hole: bool) -> list:
    """GeoJSON repeats a ring's first point, and has holes run the other way round."""
    ring = np.concatenate([ring, ring[:1]])
    x, y = ring.T
    return plain_numbers(ring[::-1] if (x[:-1] @ y[1:] > x[1:] @ y[:-1]) == hole else ring)
