"""Models as files that run without detectron2."""

from typing import Any

from detectron2.config import CfgNode

from ..modeling.families import family_of
from .graph import Exported, ExportedSegmentor, ExportedSOLO
from .rcnn import ExportedRCNN

__all__ = ["as_graph"]

_GRAPHS = {"R-CNN": ExportedRCNN, "SOLO": ExportedSOLO, "semantic": ExportedSegmentor}


def as_graph(model: Any, cfg: CfgNode, *, mask_grids: bool = False) -> Exported:
    if (name := family_of(cfg).name) not in _GRAPHS:
        raise ValueError(f"A {name} cannot be exported: its proposals come from OpenCV")
    return _GRAPHS[name](model, cfg, mask_grids=mask_grids).eval()
