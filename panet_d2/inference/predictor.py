"""A trained model, from one file, as a function of images."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data.catalog import Metadata

from ..config import parse_overrides
from ..data.inputs import Frame
from ..modeling.families import family_of
from .build import load_model
from .counting import is_near_the_limit, reaching, thresholds_of
from .detections import Detection
from .pipeline import Pipeline, Result
from .prediction import Prediction, stock_output
from .sources import Source, frames_of, is_one_image
from .tracking import TrackTable, tracked

__all__ = ["Predictor"]

logger = logging.getLogger(__name__)


class Predictor:
    """Like detectron2's ``DefaultPredictor``, but from a checkpoint, run folder or ONNX file.

    An image is a path, a PIL image, an array or a tensor. Arrays are OpenCV's: (H, W, 3) BGR,
    (H, W, 4) BGRA or (H, W) grey. Tensors are torchvision's: (3, H, W) RGB, uint8 or from 0 to 1.
    A model of other channels takes them in the order of its training files. Many images are a
    folder, a video, a batch with one more axis in front, or any list or iterator of these.

    Args:
        overrides: a dict, or ``KEY VALUE`` pairs, such as ``["MODEL.DEVICE", "cpu"]``.
        cfg: the config of a checkpoint that another tool wrote.
        threshold: the lowest score to keep, in place of those that validation chose.

    Attributes:
        model: the detectron2 model.
        classes: the name for each value of ``pred_classes``.
        thresholds: for each class, the score from which a detection counts as an object.
        metadata: for detectron2's ``Visualizer``.
    """

    def __init__(
        self,
        model: str | Path,
        overrides: Mapping[str, Any] | Sequence[Any] = (),
        *,
        cfg: CfgNode | None = None,
        threshold: float | None = None,
    ) -> None:
        self.model, self.card = load_model(
            model, parse_overrides(overrides), cfg=cfg, threshold=threshold
        )
        self.cfg, self.classes = self.card.cfg, self.card.classes
        self.metadata = Metadata(thing_classes=self.classes, stuff_classes=self.classes)
        self.family = family_of(self.cfg)
        # With no threshold, or if the user has set the model's own, all that it finds is given.
        own_floor = bool(self.card.thresholds) and self.cfg.is_users(self.family.threshold_key)
        self._keeps_all = threshold is None and (own_floor or not self.card.thresholds)
        self.thresholds = thresholds_of(self.card, threshold)
        self.threshold, self._warned = threshold, False

    @property
    def pipeline(self) -> Pipeline:
        return Pipeline(self.model, self.cfg)

    def __call__(self, source: Source) -> Any:
        """A :class:`Prediction` for one image, and a list of them for many."""
        found = [self._prediction(result) for result in self._results(source, outputs=True)]
        return found[0] if is_one_image(source) else found

    def detect(self, source: Source, file_name: str | None = None) -> Any:
        """The same instances as plain records with RLE masks, which stay small on any image."""
        results = self._results(source, file_name=file_name)
        found = [self._as_given(result).detections for result in results]
        return found[0] if is_one_image(source) else found

    def stream(
        self, source: Source, *, track: bool = False, tensors: bool = True
    ) -> Iterator[Prediction]:
        """A :class:`Prediction` for each image, page and frame in turn, in bounded memory.

        Args:
            track: follow the objects through each video, stack, folder or series of arrays.
            tensors: False leaves the dict empty, and so saves a full-size bitmap for each object.
        """
        results = self._results(source, outputs=tensors, stacks=True, in_sequence=track)
        table = TrackTable()
        for result in self.tracked(results) if track else results:
            prediction = self._prediction(result, tensors, track)
            if track:
                table.add(result.frame, prediction.objects)
                prediction.distinct = table.named_counts(self.classes)
            yield prediction

    def tracked(self, results: Iterable[Result]) -> Iterator[Result]:
        if self.family.semantic:
            raise ValueError("Tracking needs a model that tells objects apart, not a semantic one")
        return tracked(results, self.thresholds)

    def _results(
        self,
        source: Source,
        *,
        outputs: bool = False,
        stacks: bool = False,
        in_sequence: bool = False,
        file_name: str | None = None,
    ) -> Iterator[Result]:
        # A user's iterator may wait for a camera, or belong to this thread.
        ahead = not (is_one_image(source) or isinstance(source, Iterator))

        def checked(frame: Frame) -> Frame:
            if frame.pages > 1 and not stacks:  # The results would not line up with the paths.
                raise ValueError(
                    f"{frame.file_name} is a stack of {frame.pages} frames; use Predictor.stream"
                )
            if file_name and not frame.file_name:
                frame.source.path = Path(file_name)
            return frame

        pipeline = self.pipeline
        frames = frames_of(source, self.cfg, pipeline.threads * ahead, in_sequence)
        for result in pipeline.run(map(checked, frames), ahead=ahead, outputs=outputs):
            if result.frame.error:
                raise result.frame.error
            yield result

    def objects(self, frame: Frame, detections: list[Detection]) -> list[Detection]:
        """The detections that count. It warns, once, if the model may have had no room for more."""
        objects = [detections[place] for place in reaching(detections, self.thresholds)]
        if not (self._warned or self.family.semantic) and is_near_the_limit(objects, self.cfg):
            self._warned = True
            logger.warning(
                "%s has %d objects, and the model reports at most %d in an image or a tile, so "
                "counts may be too low. Use tiles, or raise TEST.DETECTIONS_PER_IMAGE and, for an "
                "R-CNN, MODEL.RPN.PRE_NMS_TOPK_TEST and POST_NMS_TOPK_TEST",
                *(frame.file_name or "An image", len(objects), self.cfg.TEST.DETECTIONS_PER_IMAGE),
            )
        return objects

    def _as_given(self, result: Result) -> Result:
        """The result with only the instances that the user gets."""
        frame, detections, output = result
        if self._keeps_all:
            return result
        if output and "instances" in output:
            kept = torch.tensor(reaching(detections, self.thresholds), dtype=torch.long)
            output = output | {"instances": output["instances"][kept]}
        return Result(frame, self.objects(frame, detections), output)

    def _prediction(self, result: Result, tensors: bool = True, track: bool = False) -> Prediction:
        frame, detections, output = self._as_given(result)
        prediction = Prediction(frame, self.objects(frame, detections), self.card, track)
        if tensors:
            prediction.update(stock_output(output, detections, frame.pixels.shape[:2], self.card))
        if tensors and track:
            instances, ids = prediction["instances"], [d.get("track", 0) for d in detections]
            instances.track_ids = instances.pred_classes.new_tensor(ids)
        return prediction
