"""Models as files that run without detectron2."""

import functools
from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN, SemanticSegmentor

from ..modeling import SOLO, DecoupledSOLO, PANetSOLOv2
from .graph import Exported, ExportedSegmentor, ExportedSOLO
from .rcnn import ExportedRCNN

__all__ = ["as_graph"]


@functools.singledispatch
def as_graph(model: Any, cfg: CfgNode, *, mask_grids: bool = False) -> Exported:
    """The graph to trace. A family adds its own with ``as_graph.register(ModelClass, Graph)``."""
    raise ValueError(f"A {type(model).__name__} cannot be exported; its family has no graph for it")


as_graph.register(GeneralizedRCNN, ExportedRCNN)
as_graph.register(SemanticSegmentor, ExportedSegmentor)
for _model in (SOLO, DecoupledSOLO, PANetSOLOv2):
    as_graph.register(_model, ExportedSOLO)
