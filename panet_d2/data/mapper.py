"""From a record to a model's input."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
import pycocotools.mask as mask_util
import torch
from detectron2.config import CfgNode, configurable, instantiate
from detectron2.data import DatasetMapper
from detectron2.data import detection_utils as utils
from detectron2.data import transforms as T
from detectron2.structures import Boxes, Instances, Keypoints

from ..choices import one_of
from ..config.lazy import lazy_of
from ..masks.polygons import BatchedPolygonMasks
from ..masks.rectangles import RectangleMasks
from ..masks.rle import from_bitmap, rectangles, to_rle
from ..modeling.families import family_of
from .augment import QuarterTurns, ResizeToFit, training_augmentations
from .channels import in_threes, select_channels
from .dataset import objects_in
from .images import read_record_image
from .semantic import BACKGROUND, label_map
from .sides import mirrored_keypoints, mirrored_names

__all__ = ["RecordMapper", "to_model_format"]

# Transforms that take rectangles to rectangles.
_UPRIGHT: tuple[type, ...] = (T.ResizeTransform, T.HFlipTransform, T.VFlipTransform, QuarterTurns)
_UPRIGHT += (T.CropTransform, T.PadTransform, T.NoOpTransform, T.BlendTransform, T.ColorTransform)


def to_model_format(pixels: np.ndarray, image_format: str) -> torch.Tensor:
    """(H, W, C) to (C, H, W). Three channels go from BGR to the order of ``INPUT.FORMAT``."""
    one_of("INPUT.FORMAT", image_format, ("BGR", "RGB"))
    swapped = image_format == "RGB" and pixels.shape[2] == 3
    pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB) if swapped else pixels.copy()
    return torch.from_numpy(pixels).permute(2, 0, 1)


class RecordMapper(DatasetMapper):
    """The stock mapper's augmentations, with our image reading and masks that stay compact.

    Args:
        paint: gives a record's label map.
        objects: whether the targets are instances.
        channels: ``INPUT.CHANNELS``, and the number that the model takes.
        mirrored_classes: the class that each becomes in a mirror.
    """

    @configurable
    def __init__(
        self,
        *,
        paint: Callable | None = None,
        objects: bool = True,
        channels: tuple[Sequence[int], int] = ((), 3),
        mirrored_classes: Sequence[int] = (),
        **stock: Any,
    ) -> None:
        super().__init__(**stock)
        self.paint, self.objects, self.channels = paint, objects, channels
        self.swaps = {
            index: other for index, other in enumerate(mirrored_classes) if index != other
        }

    @classmethod
    def from_config(
        cls,
        cfg: CfgNode,
        is_train: bool = True,
        metadata: dict | None = None,
        classes: Sequence[str] = (),
    ) -> dict[str, Any]:
        stock = cfg.clone()
        stock.defrost()
        stock.MODEL.KEYPOINT_ON = False  # The stock lookup of the flip map needs a registered name.
        arguments = super().from_config(stock, is_train)
        arguments |= {
            "use_keypoint": cfg.MODEL.KEYPOINT_ON,
            "keypoint_hflip_indices": mirrored_keypoints(metadata or {}),
            "mirrored_classes": mirrored_names(classes),
            "channels": (cfg.INPUT.CHANNELS, len(cfg.MODEL.PIXEL_MEAN)),
        }
        if is_train and (lazy := lazy_of(cfg)):
            mapper = lazy.dataloader.train.mapper
            if mapper._target_ is not DatasetMapper:
                raise ValueError("dataloader.train.mapper must be detectron2's DatasetMapper")
            arguments["augmentations"] = instantiate(mapper.augmentations)
            arguments["recompute_boxes"] = mapper.get("recompute_boxes", False)
        dense = family_of(cfg).semantic and not family_of(cfg).staged
        if dense:
            void, background = cfg.MODEL.SEM_SEG_HEAD.IGNORE_VALUE, (metadata or {}).get(BACKGROUND)
            arguments["paint"] = functools.partial(label_map, void=void, background=background)
            arguments["objects"] = False
        steps = [_never_to_nothing(step) for step in arguments["augmentations"]]
        arguments["augmentations"] = (
            training_augmentations(cfg, steps, dense=dense) if is_train else steps
        )
        if is_train and cfg.INPUT.LARGE_SCALE_JITTER.ENABLED:
            arguments["recompute_boxes"] = cfg.MODEL.MASK_ON
        return arguments

    def __call__(self, record: dict[str, Any]) -> dict[str, Any]:
        item = {key: value for key, value in record.items() if key != "annotations"}
        regions = item.pop("sem_seg_file_name", None)
        regions = utils.read_image(regions, "L").squeeze(2) if regions and self.is_train else None
        if self.paint and self.is_train:
            labels = self.paint(record)
            regions = labels if labels.dtype == np.uint8 else labels.astype(np.float32)
        pixels = select_channels(read_record_image(record), *self.channels, record["file_name"])
        colour = pixels.shape[2] == 3
        picture = T.AugInput(pixels if colour else pixels[..., [0, 0, 0]], sem_seg=regions)
        transforms = self.augmentations(picture)
        pixels = picture.image if colour else in_threes(transforms.apply_image, pixels)
        size = pixels.shape[:2]
        item["image"] = to_model_format(pixels, self.image_format)
        if regions is not None:
            item["sem_seg"] = torch.from_numpy(picture.sem_seg.astype(np.int64))
        if self.proposal_topk is not None:
            utils.transform_proposals(item, size, transforms, proposal_topk=self.proposal_topk)
        if self.is_train and self.objects:
            item["instances"] = self._targets(record, transforms, size)
        if sum(isinstance(step, T.HFlipTransform) for step in transforms.transforms) % 2:
            self._swap_sides(item)
        return item

    def _swap_sides(self, item: dict[str, Any]) -> None:
        # Beside instances, a label map is of stuff, whose classes are others.
        classes = item["instances"].gt_classes if "instances" in item else item.get("sem_seg")
        if self.swaps and classes is not None:
            before = classes.clone()
            for index, other in self.swaps.items():
                classes[before == index] = other

    def _targets(self, record: Any, transforms: Any, size: tuple[int, int]) -> Instances:
        objects = objects_in(record)
        targets = Instances(size)
        targets.gt_boxes = Boxes(
            transforms.apply_box(np.array([a["bbox"] for a in objects], float))
        )
        targets.gt_boxes.clip(size)
        targets.gt_classes = torch.tensor([a["category_id"] for a in objects], dtype=torch.int64)
        if self.use_instance_mask:
            masks = [a["segmentation"] for a in objects]
            if self.instance_mask_format == "polygon" and all(isinstance(m, list) for m in masks):
                targets.gt_masks = BatchedPolygonMasks(
                    [_moved_polygons(m, transforms) for m in masks]
                )
            else:
                source_size = record["height"], record["width"]
                targets.gt_masks = _moved_bitmasks(masks, transforms, source_size, size)
            if self.recompute_boxes:
                targets.gt_boxes = targets.gt_masks.get_bounding_boxes()
        if self.use_keypoint:
            order = self.keypoint_hflip_indices
            points = [
                utils.transform_keypoint_annotations(
                    copy.copy(a.get("keypoints", [0.0] * 3 * len(order))), transforms, size, order
                )
                for a in objects
            ]
            targets.gt_keypoints = Keypoints(np.reshape(points, (len(objects), len(order), 3)))
        return utils.filter_empty_instances(targets)


def _never_to_nothing(step: Any) -> Any:
    if type(step) is not T.ResizeShortestEdge:
        return step
    return ResizeToFit(step.short_edge_length, step.max_size, step.sample_style, step.interp)


def _moved_polygons(polygons: list, transforms: Any) -> list[np.ndarray]:
    points = [np.array(polygon, float).reshape(-1, 2) for polygon in polygons]
    return [polygon.ravel() for polygon in transforms.apply_polygons(points)]


def _moved_bitmasks(
    masks: list, transforms: Any, source_size: tuple[int, int], size: tuple[int, int]
) -> RectangleMasks:
    """Polygons are drawn at the new size. RLE is resampled to the nearest pixel, as stock does."""
    drawn = [index for index, mask in enumerate(masks) if isinstance(mask, list)]
    coded = [index for index, mask in enumerate(masks) if not isinstance(mask, list)]
    outlines = {index: _moved_polygons(masks[index], transforms) for index in drawn}
    drawn = [index for index in drawn if outlines[index]]
    new, new_owner = rectangles([to_rle(outlines[index], *size) for index in drawn], size[0])
    old, old_owner = _resampled([masks[index] for index in coded], transforms, source_size, size)
    boxes = np.concatenate([new, old])
    owner = np.concatenate([np.array(drawn, int)[new_owner], np.array(coded, int)[old_owner]])
    kept = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(1))
    kept = kept[np.argsort(owner[kept], kind="stable")]
    return RectangleMasks(boxes[kept], owner[kept], len(masks), size)


def _resampled(
    rles: list, transforms: Any, source_size: tuple[int, int], size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    if all(isinstance(step, _UPRIGHT) for step in transforms.transforms):
        boxes, owner = rectangles(rles, source_size[0])
        # Rounding first settles exact ties, which a flip would otherwise tip either way.
        moved = np.floor(transforms.apply_box(boxes.astype(float)).round(6) + 0.5)
        return moved.clip(0, size[::-1] * 2), owner
    bitmaps = (transforms.apply_segmentation(mask_util.decode(rle)) for rle in rles)
    return rectangles([from_bitmap(bitmap == 1) for bitmap in bitmaps], size[0])
