"""From a record to a model's input."""

import copy
import functools
from collections.abc import Callable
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
from ..layers.polygon_masks import BatchedPolygonMasks
from ..layers.rectangle_masks import RectangleMasks
from ..layers.rle import from_bitmap, rectangles, to_rle
from ..lazy import lazy_of
from ..modeling.families import family_of
from .images import read_image
from .semantic import BACKGROUND, label_map

__all__ = [
    "RecordMapper",
    "flipped_keypoint_order",
    "read_record_image",
    "resizes_later",
    "to_model_format",
]

# Transforms that take rectangles to rectangles.
_UPRIGHT = (T.ResizeTransform, T.HFlipTransform, T.VFlipTransform, T.CropTransform, T.PadTransform)
_UPRIGHT += (T.NoOpTransform, T.BlendTransform, T.ColorTransform)  # type: ignore[assignment]


def read_record_image(record: Any) -> np.ndarray:
    image = read_image(record["file_name"], apply_exif=not record.get("ignore_exif"))
    if image.shape[:2] != (record["height"], record["width"]):
        raise ValueError(
            f"The image {record['file_name']} is now {image.shape[1]}×{image.shape[0]}, but its "
            f"labels are for {record['width']}×{record['height']}"
        )
    return image


def resizes_later(cfg: CfgNode) -> bool:
    """Tiling and test-time augmentation start from the image at its own size."""
    return bool(cfg.TEST.AUG.ENABLED or cfg.TEST.TILE.SIZE)


def to_model_format(bgr: np.ndarray, image_format: str) -> torch.Tensor:
    """(H, W, 3) to (3, H, W), in the channel order of ``INPUT.FORMAT``."""
    one_of("INPUT.FORMAT", image_format, ("BGR", "RGB"))
    pixels = cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB) if image_format == "RGB" else bgr.copy()
    return torch.from_numpy(pixels).permute(2, 0, 1)


def flipped_keypoint_order(metadata: dict[str, Any]) -> list[int]:
    """Which keypoint each becomes in a mirror: by the flip map, or by left and right in names."""
    names = list(metadata.get("keypoint_names", ()))
    pairs = metadata.get("keypoint_flip_map") or [
        (name, name.replace(left, right))
        for left, right in (("left", "right"), ("Left", "Right"), ("LEFT", "RIGHT"))
        for name in names
        if left in name
    ]
    other = {a: b for pair in pairs if set(pair) <= set(names) for a, b in (pair, pair[::-1])}
    return [names.index(other.get(name, name)) for name in names]


class RecordMapper(DatasetMapper):
    """The stock mapper's augmentations, with our image reading and masks that stay compact."""

    @configurable
    def __init__(
        self, *, paint: Callable | None = None, objects: bool = True, **stock: Any
    ) -> None:
        """``paint`` gives a record's label map, and ``objects`` adds its instances."""
        super().__init__(**stock)
        self.paint, self.objects = paint, objects

    @classmethod
    def from_config(
        cls, cfg: CfgNode, is_train: bool = True, metadata: dict | None = None
    ) -> dict[str, Any]:
        stock = cfg.clone()
        stock.defrost()
        stock.MODEL.KEYPOINT_ON = False  # The stock lookup of the flip map needs a registered name.
        arguments = super().from_config(stock, is_train)
        arguments["use_keypoint"] = cfg.MODEL.KEYPOINT_ON
        arguments["keypoint_hflip_indices"] = flipped_keypoint_order(metadata or {})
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
            if is_train and cfg.INPUT.CROP.ENABLED:  # As in DeepLab, the crop follows the resize.
                arguments["augmentations"][:2] = arguments["augmentations"][1::-1]
        jitter = cfg.INPUT.LARGE_SCALE_JITTER
        if is_train and jitter.ENABLED:
            size = jitter.SIZE or max(cfg.INPUT.MIN_SIZE_TRAIN)
            arguments["recompute_boxes"] = cfg.MODEL.MASK_ON
            arguments["augmentations"] = [
                T.ResizeScale(*jitter.SCALES, size, size),
                # Padding would add labels, with a value that differs between versions.
                T.RandomCrop("absolute", (size, size)) if dense else T.FixedSizeCrop((size, size)),
                *(a for a in arguments["augmentations"] if isinstance(a, T.RandomFlip)),
            ]
        return arguments

    def __call__(self, record: dict[str, Any]) -> dict[str, Any]:
        item = {key: value for key, value in record.items() if key != "annotations"}
        regions = item.pop("sem_seg_file_name", None)
        regions = utils.read_image(regions, "L").squeeze(2) if regions and self.is_train else None
        if self.paint and self.is_train:
            labels = self.paint(record)
            regions = labels if labels.dtype == np.uint8 else labels.astype(np.float32)
        picture = T.AugInput(read_record_image(record), sem_seg=regions)
        transforms = self.augmentations(picture)
        size = picture.image.shape[:2]
        item["image"] = to_model_format(picture.image, self.image_format)
        if regions is not None:
            item["sem_seg"] = torch.from_numpy(picture.sem_seg.astype(np.int64))
        if self.proposal_topk is not None:
            utils.transform_proposals(item, size, transforms, proposal_topk=self.proposal_topk)
        if self.is_train and self.objects:
            item["instances"] = self._targets(record, transforms, size)
        return item

    def _targets(self, record: dict[str, Any], transforms: Any, size: tuple[int, int]) -> Instances:
        objects = [a for a in record["annotations"] if not a["iscrowd"]]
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
