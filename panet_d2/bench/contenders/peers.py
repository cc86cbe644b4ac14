"""Models that run outside detectron2: torchvision's and Ultralytics', and an exported file."""

import importlib
import os
from typing import Any

import numpy as np
import pycocotools.mask as mask_util
import torch
from detectron2.data.detection_utils import read_image as stock_read_image
from torch import Tensor
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.transforms.functional import to_tensor

from ...data.dataset import objects_in
from ...data.images import read_image
from ...inference.detections import model_input, run_model, to_detections
from ...inference.onnx_model import OnnxModel
from ...masks.rle import to_rle
from ..contender import IDLE_RATE, Contender, disc_like, keep_in_range
from ..workload import Case

__all__ = ["Exported", "Torchvision", "Ultralytics"]


class Exported(Contender):
    def __init__(self, path: str, case: Case) -> None:
        super().__init__("cpu", case)
        self.model = OnnxModel(path)

    def infer(self) -> None:
        cfg = self.model.card.cfg
        inputs = [model_input(cfg, read_image(record["file_name"])) for record in self.records]
        self.clock.lap("read")
        found = run_model(self.model, cfg, inputs)
        self.clock.lap("whole graph")
        for output in found:
            to_detections(output)


class Ultralytics(Contender):
    """YOLO26s-seg in eager mode. Its random weights find nothing, so it makes no masks."""

    def __init__(self, device: str, case: Case) -> None:
        super().__init__(device, case)
        if case.training:
            raise ValueError("ultralytics is timed in inference alone; give --modes inference")
        os.environ.setdefault("YOLO_OFFLINE", "1")  # Or it looks for the internet, and reports use.
        self.model = importlib.import_module("ultralytics").YOLO("yolo26s-seg.yaml")

    def infer(self) -> None:
        images = [stock_read_image(record["file_name"], "BGR") for record in self.records]
        self.clock.lap("read")
        self.model.predict(images, imgsz=self.case.size[1], device=self.device, verbose=False)
        self.clock.lap("whole network")


class Torchvision(Contender):
    def __init__(self, device: str, case: Case) -> None:
        super().__init__(device, case)
        # What maskrcnn_resnet50_fpn builds around its weights: frozen BN and a frozen first stage.
        backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None, trainable_layers=3)
        model = self.model = MaskRCNN(backbone, 91, min_size=case.size[0], max_size=case.size[1])
        model.to(device).train(case.training)
        keep_in_range(model, 1)
        self.optimizer = torch.optim.SGD(model.parameters(), IDLE_RATE, 0.9, weight_decay=1e-4)
        self.lap_after(model.transform, "read")
        self.lap_after(model.backbone, "backbone")
        self.lap_after(model.rpn, "rpn")
        self.lap_after(model.roi_heads, "heads" if case.training else "mask")
        model.rpn.register_forward_hook(
            lambda _, inputs, output: (
                self.boxes(inputs[0].image_sizes, self.case.proposals),
                output[1],
            )
        )
        model.roi_heads.mask_predictor.register_forward_hook(
            lambda _, __, logits: (
                None if case.training else logits.copy_(disc_like(logits[:1, :1]).logit())
            )
        )
        self._select = model.roi_heads.postprocess_detections
        model.roi_heads.postprocess_detections = self._fix_detections

    def _fix_detections(self, *arguments: Any) -> tuple[list[Tensor], ...]:
        self._select(*arguments)
        self.clock.lap("box")
        boxes = self.boxes(arguments[-1], self.case.detections)
        ones = [torch.ones(self.case.detections, device=self.device)] * len(boxes)
        return boxes, ones, [scores.long() for scores in ones]

    def _images(self) -> list[Tensor]:
        images = (stock_read_image(record["file_name"], "RGB") for record in self.records)
        return [to_tensor(image.copy()).to(self.device) for image in images]

    def train(self) -> None:
        targets = []
        for record in self.records:
            objects = objects_in(record)
            rles = [to_rle(a["segmentation"], record["height"], record["width"]) for a in objects]
            target = {
                "boxes": torch.tensor([a["bbox"] for a in objects], dtype=torch.float32),
                "labels": torch.tensor([a["category_id"] % 90 + 1 for a in objects]),
                "masks": torch.from_numpy(mask_util.decode(rles)).permute(2, 0, 1).contiguous(),  # type: ignore[arg-type]
            }
            targets.append({key: value.to(self.device) for key, value in target.items()})
        self.optimizer.zero_grad()
        torch.stack([*self.model(self._images(), targets).values()]).sum().backward()
        self.clock.lap("backward")
        self.optimizer.step()

    def infer(self) -> None:
        for output in self.model(self._images()):
            for mask in (output["masks"][:, 0] > 0.5).cpu().numpy():
                mask_util.encode(np.asfortranarray(mask, np.uint8))
