"""Giving a model the same work whatever its weights find, and marking the ends of its stages."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from detectron2.modeling import GeneralizedRCNN, SemanticSegmentor
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from ..fast.batched.roi_heads import Detections
from ..fast.rcnn import FastGeneralizedRCNN
from ..modeling import SOLO, ClassicRCNN
from .contender import Contender, disc_like
from .workload import fixed_boxes

__all__ = ["fix_work"]

_CANDIDATES_A_DETECTION = 5


@functools.singledispatch
def fix_work(model: nn.Module, run: Contender) -> None:
    """Prepare ``model`` to be timed by ``run``. A family from outside registers its own::

    @fix_work.register
    def _(model: MyModel, run: Contender) -> None:
        run.lap_after(model, "network")
    """
    raise ValueError(
        f"panet bench cannot give a {type(model).__name__} fixed work. Register a function for "
        "its class with panet_d2.bench.fixed_work.fix_work"
    )


@fix_work.register
def _rcnn(model: GeneralizedRCNN, run: Contender) -> None:
    heads, find_masks = model.roi_heads, model.roi_heads.forward_with_given_boxes

    def fixed_proposals(_: nn.Module, inputs: tuple, output: tuple) -> tuple:
        sizes = inputs[0].image_sizes
        proposals = [
            Instances(size, proposal_boxes=Boxes(boxes), objectness_logits=boxes[:, 0] * 0)
            for size, boxes in zip(sizes, run.boxes(sizes, run.case.proposals), strict=True)
        ]
        return proposals, output[1]

    def fixed_detections(features: dict, found: list[Instances]) -> list[Instances]:
        run.clock.lap("box")
        results = find_masks(features, _detections(run, found, heads.num_classes))
        for instances in results:  # Random weights give noise, which no real mask looks like.
            if instances.has("pred_masks"):
                instances.pred_masks = disc_like(instances.pred_masks)
        return results

    run.lap_after(model.backbone, "backbone")
    run.lap_after(model.proposal_generator, "rpn")
    run.lap_after(heads, "heads" if run.case.training else "mask")
    model.proposal_generator.register_forward_hook(fixed_proposals)
    heads.forward_with_given_boxes = fixed_detections


@fix_work.register
def _padded_rcnn(model: FastGeneralizedRCNN, run: Contender) -> None:
    """The padded passes work on every slot whatever they find. Only the pasting needs fixing."""
    if not model.pads():
        return _rcnn(model, run)
    detect, count = model.padded_detections, run.case.detections

    def fixed_results(batch: list[dict]) -> Detections:
        found = detect(batch)
        run.clock.lap("whole network")
        boxes = torch.stack(run.boxes([tuple(item["image"].shape[1:]) for item in batch], count))
        scores, masks = torch.ones_like(boxes[..., 0]), found.masks
        if masks is not None:
            masks = disc_like(masks.new_empty(len(batch), count, *masks.shape[2:]))
        fixed = Detections(scores.long().sum(1), boxes, scores, scores.long() * 0, masks)
        run.clock.lap("ignored")
        return fixed

    if run.case.training:
        run.lap_after(model, "forward")
    model.padded_detections = fixed_results  # type: ignore[method-assign]


def _detections(run: Contender, found: list[Instances], num_classes: int) -> list[Instances]:
    sizes, count = [instances.image_size for instances in found], run.case.detections
    classes = torch.arange(count, device=run.device) % num_classes
    return [
        Instances(size, pred_boxes=Boxes(boxes), scores=boxes[:, 0] * 0 + 1, pred_classes=classes)
        for size, boxes in zip(sizes, run.boxes(sizes, count), strict=True)
    ]


@fix_work.register
def _solo(model: SOLO, run: Contender) -> None:
    """Five candidates a detection, spread over all levels, each with a disc for its mask."""
    head: Any = model.head
    find_masks = head.masks

    def fixed_scores(_: nn.Module, __: tuple, levels: list[Tensor]) -> None:
        cells = sum(logits[0, 0].numel() for logits in levels)
        step = max(cells // (_CANDIDATES_A_DETECTION * run.case.detections), 1)
        for logits in levels:
            chosen = torch.arange(0, logits[0, 0].numel(), step, device=run.device)
            rows, columns = chosen // logits.shape[3], chosen % logits.shape[3]
            scores = (chosen % 97).to(logits.dtype) / 50
            logits.fill_(-10)[0, chosen % logits.shape[1], rows, columns] = scores
        run.clock.lap("classes")

    def fixed_masks(*arguments: Any) -> Iterator[Tensor]:
        for soft in find_masks(*arguments):
            run.clock.lap("masks")
            boxes = fixed_boxes(run.records[0], soft.shape[1:], len(soft)).long().tolist()
            for mask, (x0, y0, x1, y1) in zip(soft.zero_(), boxes, strict=True):
                side = max(min(x1 - x0, y1 - y0), 1)
                patch = mask[y0 : y0 + side, x0 : x0 + side]
                patch.copy_(disc_like(mask.new_empty(side, side))[: len(patch), : patch.shape[1]])
            run.clock.lap("ignored")
            yield soft

    run.lap_after(model.backbone, "backbone")
    run.lap_after(model, "head")
    if not run.case.training:
        model.use_point_nms, model.test_topk_per_image = False, run.case.detections
        head.register_forward_hook(fixed_scores)
        head.masks = fixed_masks


@fix_work.register
def _segmentor(model: SemanticSegmentor, run: Contender) -> None:
    run.lap_after(model.backbone, "backbone")
    for name in ("context", "texture"):
        if module := getattr(model.sem_seg_head, name, None):
            run.lap_after(module, name)
    run.lap_after(model, "head")


@fix_work.register
def _classic_rcnn(model: ClassicRCNN, run: Contender) -> None:
    """Selective search is left out: its results are cached, and no model's own work."""

    def fixed_proposals(item: dict) -> Tensor:
        return fixed_boxes(run.records[0], item["image"].shape[1:], model.search.get("topk", 2000))

    model.svm.fitted.fill_(True)
    vars(model)["propose"] = fixed_proposals
    model.backbone.register_forward_pre_hook(lambda *_: run.clock.lap("warp and scores"))
    run.lap_after(model.backbone, "cnn")
    run.lap_after(model, "warp and scores")
