"""What a ``Predictor`` gives for one image."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import paste_masks_in_image
from detectron2.structures import Boxes, Instances
from PIL import Image

from ..data.inputs import Frame
from ..data.semantic import predicted_map
from ..masks.rle import paint
from ..modeling.families import family_of
from ..weights.checkpoint import ModelCard
from .detections import Detection
from .overlay import draw

__all__ = ["Prediction", "stock_output"]


class Prediction(dict[str, Any]):
    """``DefaultPredictor``'s dict, with ``"instances"`` or ``"sem_seg"``, which can also be drawn.

    Attributes:
        image: the pixels, (H, W, 3) BGR or the model's own channels.
        file, frame: the file that it came from, and its number in a video or a stack, or None.
        objects: a plain record, with an RLE mask, for each detection that reaches its threshold.
        distinct: when tracking, the number of distinct objects of each class so far.
    """

    def __init__(
        self, frame: Frame, objects: list[Detection], card: ModelCard, tracked: bool = False
    ) -> None:
        super().__init__()
        self.image, self.file, self.frame = frame.pixels, frame.file_name, frame.number
        self.objects, self.classes = objects, card.classes
        self.distinct: dict[str, int] = {}
        self._areas, self._tracked = family_of(card.cfg).semantic, tracked

    @property
    def counts(self) -> dict[str, int]:
        """The number of objects of each class that has any."""
        return dict(Counter(self.classes[d["class_index"]] for d in self.objects))

    def draw(self) -> Image.Image:
        """The overlay that ``panet predict`` writes. A notebook shows it; ``.save`` writes it."""
        bgr = draw(self.image, self.objects, self.classes, areas=self._areas, tracked=self._tracked)
        return Image.fromarray(bgr[..., ::-1])


def stock_output(
    output: dict[str, Any] | None, detections: list[Detection], size: Sequence[int], card: ModelCard
) -> dict[str, Any]:
    """What detectron2 would give: tensors on the model's device, with masks as full bitmaps.

    Args:
        output: the model's own, with an instance for each record. Joined tiles have none.
    """
    cfg, count = card.cfg, len(card.classes)
    if output is None and family_of(cfg).semantic:
        labels = torch.from_numpy(predicted_map(detections, size, count))[None].long()
        return {"sem_seg": torch.zeros(count, *size, dtype=torch.uint8).scatter_(0, labels, 1)}
    if output is None:
        return {"instances": _as_instances(detections, size, cfg)}
    if "instances" not in output:
        return output
    instances = output["instances"].to(cfg.MODEL.DEVICE)
    if instances.has("mask_grids"):
        grids, boxes = instances.get_fields().pop("mask_grids"), instances.pred_boxes.tensor
        if grids.is_cpu:
            instances.pred_masks = _bitmaps(detections, size)
        else:
            instances.pred_masks = paste_masks_in_image(grids, boxes, tuple(size)).bool()
    return output | {"instances": instances}


def _as_instances(detections: list[Detection], size: Sequence[int], cfg: CfgNode) -> Instances:
    boxes = torch.tensor([d["bbox"] for d in detections]).view(-1, 4)
    instances = Instances(size, pred_boxes=Boxes(boxes + F.pad(boxes[:, :2], (2, 0))))
    instances.scores = torch.tensor([d["score"] for d in detections])
    instances.pred_classes = torch.tensor([d["class_index"] for d in detections], dtype=torch.long)
    if cfg.MODEL.MASK_ON:
        instances.pred_masks = _bitmaps(detections, size)
    if cfg.MODEL.KEYPOINT_ON:
        points = torch.tensor([d["keypoints"] for d in detections])
        shape = len(detections), cfg.MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS, 3
        instances.pred_keypoints = points.view(shape) + torch.tensor([0.5, 0.5, 0])
    return instances


def _bitmaps(detections: list[Detection], size: Sequence[int]) -> torch.Tensor:
    # numpy's zeros take memory only where they are written to.
    bitmaps = np.zeros((len(detections), *size), bool)
    for bitmap, detection in zip(bitmaps, detections, strict=True):
        paint(bitmap, [(True, detection["segmentation"])])
    return torch.from_numpy(bitmaps)
