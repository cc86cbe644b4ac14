"""The models that ``panet bench`` times, each run the way that its own users run it."""

from collections.abc import Callable

import torch
from detectron2.config import CfgNode

from ...config import apply_overrides, load_config, on_gpu
from ...data.dataset import Record
from ...inference.onnx_model import is_onnx
from ...modeling.variants import variants
from ..workload import Case
from .detectron2 import Detectron2
from .peers import Exported, Torchvision, Ultralytics

__all__ = ["CONTENDERS", "make_contender", "usual_contenders"]

CONTENDERS = {
    "ours": "this model on the fast path",
    "plain": "the same weights on stock modules, computed the direct way",
    "matched": "its matched baseline on stock modules",
    "detectron2": "stock detectron2 Mask R-CNN R50-FPN",
    "torchvision": "torchvision's maskrcnn_resnet50_fpn",
    "tuned": "detectron2's Mask R-CNN R50-FPN on the fast path",
    "mixed": "stock detectron2 Mask R-CNN R50-FPN in mixed precision",
    "compiled": "this model on the fast path, compiled and, on a GPU, replayed as CUDA graphs",
    "ultralytics": "Ultralytics' YOLO26s-seg, if it is installed",
}
_STOCK_CONFIG = "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"


def usual_contenders(device: str) -> list[str]:
    """This model, and the peers that it has if it segments instances."""
    peers = ["detectron2", *["mixed"] * device.startswith("cuda"), "torchvision", "tuned"]
    return ["ours", "plain", "matched", *peers]


def make_contender(
    name: str, cfg: CfgNode, weights: str, case: Case
) -> Callable[[list[Record]], dict[str, float]]:
    """A function that runs one batch and returns the seconds of each stage."""
    torch.manual_seed(0)
    if is_onnx(weights):
        if name == "ours":
            return Exported(weights, case)
        weights = ""
    if name == "torchvision":
        return Torchvision(cfg.MODEL.DEVICE, case)
    if name == "ultralytics":
        return Ultralytics(cfg.MODEL.DEVICE, case)
    if name in ("detectron2", "mixed", "tuned"):
        from detectron2 import model_zoo  # It warns on import, which a worker does not show.

        asked, cfg = cfg, load_config(model_zoo.get_config_file(_STOCK_CONFIG))
        cfg.MODEL.DEVICE = asked.MODEL.DEVICE
        cfg.SPEED = asked.SPEED
        cfg.INPUT.MASK_FORMAT = asked.INPUT.MASK_FORMAT
    cfg = (
        next(iter(variants(cfg, ablate=False, fusions=False).values()))
        if name == "matched"
        else cfg.clone()
    )
    if name == "compiled":
        graphs = not case.training and cfg.MODEL.META_ARCHITECTURE == "GeneralizedRCNN"
        apply_overrides(cfg, {"SPEED.COMPILE": True, "SPEED.CUDA_GRAPHS": graphs})
    elif name not in ("ours", "tuned"):
        half = "float16" if on_gpu(cfg) else "bfloat16"
        plain = {
            "SPEED.ACCELERATE": False,
            "SPEED.PRECISION": half if name == "mixed" else "float32",
            "INPUT.MASK_FORMAT": "polygon",
        }
        apply_overrides(cfg, plain)
    return Detectron2(cfg, weights if name in ("ours", "plain", "compiled") else "", case)
