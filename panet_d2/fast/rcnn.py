"""``GeneralizedRCNN`` on a GPU: the padded passes, compiled and replayed if asked."""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from detectron2.modeling import GeneralizedRCNN, detector_postprocess
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor

from ..layers.eager import is_eager
from .batched.inputs import Images, pack_images, pack_objects
from .batched.model import can_pad, detect, training_losses
from .batched.roi_heads import Detections
from .compiling import Compiled
from .giving_way import give_way
from .graphs import Graphs
from .private import mark_dynamic

__all__ = ["REPLACEMENTS", "FastGeneralizedRCNN"]

Batch = list[dict[str, Any]]


class FastGeneralizedRCNN(GeneralizedRCNN):
    """On a CPU, and for a model or a call that the padded passes do not cover, the stock class."""

    use_kernels = True
    pads_on_cpu = False  # There it is slower: a CPU gains by skipping what padding fills in.
    graphs: Graphs | None = None
    compiled_losses: Compiled | None = None
    compiled_detect: Compiled | None = None
    _padding_failed = False
    _log: "_LateLog | None" = None

    def pads(self) -> bool:
        """Whether a call would now take the padded passes."""
        wanted = self.pads_on_cpu or self.device.type in ("cuda", "meta")
        return is_eager() and wanted and not self._padding_failed and can_pad(self)

    def compile_passes(self, **options: Any) -> None:
        """Compile each padded pass as one graph, on its first use."""
        # The trial compares losses, so the compiled code must draw the same regions.
        options = options or {"options": {"fallback_random": True}}
        self.compiled_losses = Compiled(training_losses, _losses_of, fullgraph=True, **options)
        self.compiled_detect = Compiled(detect, _scores_of, fullgraph=True, **options)

    def forward(self, batched_inputs: Batch) -> Any:
        if self.training and self.pads() and "instances" in batched_inputs[0]:
            return self._padded_or_stock(self._padded_losses, super().forward, batched_inputs)
        return super().forward(batched_inputs)

    def inference(
        self,
        batched_inputs: Batch,
        detected_instances: list[Instances] | None = None,
        do_postprocess: bool = True,
    ) -> Any:
        stock = super().inference
        if detected_instances is not None or self.training or not self.pads():
            return stock(batched_inputs, detected_instances, do_postprocess)
        found = self._padded_or_stock(
            self._padded_inference, lambda batch: stock(batch, None, False), batched_inputs
        )
        if not do_postprocess:
            return found
        sizes = (
            (item.get("height", of_image.image_size[0]), item.get("width", of_image.image_size[1]))
            for item, of_image in zip(batched_inputs, found, strict=True)
        )
        return [
            {"instances": detector_postprocess(f, *s)} for f, s in zip(found, sizes, strict=True)
        ]

    def _padded_or_stock(self, padded: Callable, stock: Callable, batch: Batch) -> Any:
        try:
            return padded(batch)
        except Exception as error:
            failure = error.with_traceback(None)  # That would hold on to the pass's tensors.
        # If the input is at fault, this raises detectron2's own error, and nothing is given up.
        result = stock(batch)
        give_way("The padded batch", failure)
        self._padding_failed = True
        return result

    def _images(self, batch: Batch) -> Images:
        return pack_images([item["image"] for item in batch], self.backbone, self.device)

    def _padded_losses(self, batch: Batch) -> dict[str, Tensor]:
        targets, images = [item["instances"] for item in batch], self._images(batch)
        objects = pack_objects(targets, self.roi_heads.mask_on, self.device)
        if self.compiled_losses:
            mark_dynamic(objects.boxes, 0, 1), mark_dynamic(objects.classes, 0, 1)
            if masks := objects.masks:
                mark_dynamic(masks.spans, 0, 1)
                mark_dynamic(masks.edges, 0), mark_dynamic(masks.rectangles, 0)
            losses, figures = self.compiled_losses(self, _kind(images), images, objects)
        else:
            losses, figures = training_losses(self, images, objects)
        self._log = self._log or _LateLog()
        self._log.put(figures)
        return losses

    @torch.no_grad()
    def padded_detections(self, batch: Batch) -> Detections:
        """The whole of inference up to its one wait, which is for ``counts``."""

        def run(pixels: Tensor, extents: Tensor, threshold: Tensor) -> Detections:
            images = Images(pixels, extents)
            if self.compiled_detect:
                return self.compiled_detect(self, _kind(images), images, threshold)
            return detect(self, images, threshold)

        threshold = self.roi_heads.box_predictor.test_score_thresh
        inputs = *self._images(batch), torch.full((), float(threshold), device=self.device)
        if self.graphs is None:
            return run(*inputs)
        with torch.cuda.device(self.device) if inputs[0].is_cuda else contextlib.nullcontext():
            return Detections(*self.graphs(run, self, self._graph_settings(), *inputs))  # type: ignore[arg-type]

    def _graph_settings(self) -> tuple:
        rpn, heads = self.proposal_generator, self.roi_heads
        numbers = (vars(part).values() for part in (rpn, heads, heads.box_predictor))
        return (
            [value for value in itertools.chain(*numbers) if isinstance(value, int)],
            (rpn.nms_thresh, rpn.min_box_size, heads.box_predictor.test_nms_thresh),
            (rpn.pre_nms_topk[False], rpn.post_nms_topk[False]),
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        )

    def _padded_inference(self, batch: Batch) -> list[Instances]:
        found, results = self.padded_detections(batch), []
        for image, (item, count) in enumerate(zip(batch, found.counts.tolist(), strict=True)):
            instances = Instances(tuple(item["image"].shape[1:]))
            instances.pred_boxes = Boxes(found.boxes[image, :count])
            instances.scores = found.scores[image, :count]
            instances.pred_classes = found.classes[image, :count]
            if found.masks is not None:
                instances.pred_masks = found.masks[image, :count, None]
            results.append(instances)
        return results


def _kind(images: Images) -> tuple:
    """Mark the sizes that vary, and return what a compiled graph is specific to."""
    pixels = images.pixels
    mark_dynamic(pixels, 0, 2, 4), mark_dynamic(images.extents, 0)
    return len(pixels) == 1, pixels.dtype


def _losses_of(output: tuple[dict[str, Tensor], Any]) -> Tensor:
    return torch.stack(list(output[0].values()))


def _scores_of(found: Detections) -> Tensor:
    """With a constant, so that one faint detection more or less does not decide."""
    return torch.cat([found.scores.flatten(), found.scores.new_ones(1)])


class _LateLog:
    """Puts a step's figures in detectron2's event storage once they have reached the host."""

    def __init__(self) -> None:
        self._sent: deque[tuple[list[str], Tensor, Any]] = deque()

    def __reduce__(self) -> tuple:
        return type(self), ()

    def put(self, figures: dict[str, Tensor]) -> None:
        values, arrival = torch.stack(list(figures.values())), None
        if values.is_meta:
            return
        if values.is_cuda:
            stream = torch.cuda.current_stream(values.device)
            values, arrival = values.to("cpu", non_blocking=True), stream.record_event()
        self._sent.append((list(figures), values, arrival))
        while self._sent and (self._sent[0][2] is None or self._sent[0][2].query()):
            names, values, _ = self._sent.popleft()
            for name, value in zip(names, values.tolist(), strict=True):
                if math.isfinite(value):
                    get_event_storage().put_scalar(name, value)


REPLACEMENTS: dict[type, type] = {GeneralizedRCNN: FastGeneralizedRCNN}
