"""The one way from images to detections, for every command and for Python.

Frames are cut into tiles, resized on threads, run in batches, and joined again. Without
``TEST.TILE.SIZE``, a frame is one tile.
"""

import copy
import logging
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode
from torch import nn

from ..data.inputs import Frame
from ..data.prefetch import BYTES_AHEAD, map_ahead, usable_cores
from ..modeling.families import family_of
from ..progress import progress_bar
from .counting import suppress_duplicates
from .detections import Detection, model_input, run_model, to_detections
from .tiling import Box, JoinedAreas, JoinedObjects, tiles_of

__all__ = ["Pipeline", "Result"]

logger = logging.getLogger(__name__)
# What a batch holds when TEST.BATCH_SIZE is 0. A CPU's caches are best served by small ones.
_BATCH_PIXELS = {"cpu": 512 * 512, "accelerator": 8 * 800 * 1344}
_LARGEST_BATCH = 32
_BATCHES_HELD = 4  # How many batches' worth may wait for others of their own size.


class Result(NamedTuple):
    """If ``frame.error`` is set, the frame could not be done, and has no detections."""

    frame: Frame
    detections: list[Detection]
    output: dict[str, Any] | None = None  # the model's own, if it was asked for and is of one tile


@dataclass(eq=False)
class _Tile:
    frame: Frame
    box: Box
    all_boxes: list[Box]  # of its frame
    blanks: dict[bytes, list[Detection]]  # what its frame's tiles of a single colour gave
    colour: bytes | None = None  # if it has only one
    input: dict[str, Any] | None = None  # None again once it has run
    detections: list[Detection] = field(default_factory=list)
    output: dict[str, Any] | None = None

    @property
    def held_bytes(self) -> int:
        """Its share of the frame, and its input."""
        input_bytes = self.input["image"].nbytes if self.input else 0
        return self.frame.pixels.nbytes // len(self.all_boxes) + input_bytes


class Pipeline:
    """Runs a model in evaluation mode, or an exported one, over any number of frames.

    Only tiles that the model would pad to the same size share a batch. GroupNorm and attention see
    the padding, so any other batch would change an image's result.

    Attributes:
        threads: how many threads should decode images for it.
    """

    def __init__(self, model: nn.Module, cfg: CfgNode) -> None:
        if cfg.TEST.BATCH_SIZE < 0:
            raise ValueError(f"TEST.BATCH_SIZE is {cfg.TEST.BATCH_SIZE}; give 1 or more, or 0")
        if not 0 <= cfg.TEST.MASK_NMS_THRESH < 1:
            raise ValueError(
                f"TEST.MASK_NMS_THRESH is {cfg.TEST.MASK_NMS_THRESH}; give an IoU under 1, or 0"
            )
        tiles_of((1, 1), cfg.TEST.TILE.SIZE, cfg.TEST.TILE.OVERLAP)  # It refuses bad settings.
        self.model, self.cfg = model, cfg
        on_cpu = torch.device(cfg.MODEL.DEVICE).type == "cpu"
        # On the CPU, more threads would only take cores from the model.
        self.threads = 1 if on_cpu else min(usable_cores(), 8)
        self._batch_pixels = _BATCH_PIXELS["cpu" if on_cpu else "accelerator"]
        self._largest_batch = cfg.TEST.BATCH_SIZE or _LARGEST_BATCH
        padder = model if hasattr(model, "size_divisibility") else getattr(model, "backbone", None)
        self._padding = max(getattr(padder, "size_divisibility", 0), 1)

    def run(
        self, frames: Iterable[Frame], *, ahead: bool = True, outputs: bool = False
    ) -> Iterator[Result]:
        """A result for each frame, in order, in bounded memory.

        Args:
            ahead: draw and prepare the next frames on other threads. Without it, no frame waits for
                later ones either, unless ``TEST.BATCH_SIZE`` asks for that.
            outputs: keep the model's own outputs, which may be large.
        """
        tiles = map_ahead(
            self._prepare, self._cut(frames), self.threads * ahead, lambda tile: tile.held_bytes
        )
        joiner = JoinedAreas if family_of(self.cfg).semantic else JoinedObjects
        for tile in self._in_batches(tiles, outputs, ahead or self.cfg.TEST.BATCH_SIZE > 0):
            frame, boxes = tile.frame, tile.all_boxes
            if len(boxes) == 1:
                yield Result(frame, tile.detections, tile.output)
                continue
            if tile.box == boxes[0]:
                joined = joiner(boxes)
                bar = progress_bar(None, "tiles", total=len(boxes), unit="tile")
            joined.add(tile.box, tile.detections)
            bar.update()
            if tile.box == boxes[-1]:
                bar.close()
                yield Result(frame, [] if frame.error else joined.detections())

    def _cut(self, frames: Iterable[Frame]) -> Iterator[_Tile]:
        tiling = self.cfg.TEST.TILE
        for frame in frames:
            boxes = tiles_of(frame.pixels.shape[:2], tiling.SIZE, tiling.OVERLAP)
            blanks: dict[bytes, list[Detection]] = {}
            yield from (_Tile(frame, box, boxes, blanks) for box in boxes)

    def _prepare(self, tile: _Tile) -> _Tile:
        frame, (x0, y0, x1, y1) = tile.frame, tile.box
        if frame.error:
            return tile
        pixels, whole = frame.pixels[y0:y1, x0:x1], len(tile.all_boxes) == 1
        # The margins of a slide or a map are many equal tiles, of which one need run.
        if not whole and (pixels[0] == pixels[0, 0]).all() and (pixels == pixels[0]).all():
            tile.colour = pixels[0, 0].tobytes()
            if tile.colour in tile.blanks:
                tile.detections = copy.deepcopy(tile.blanks[tile.colour])
                return tile
        try:
            tile.input = model_input(self.cfg, pixels, frame.file_name, for_run_model=True)
            if not whole:  # What a model looks up by name is of the whole image.
                tile.input.pop("file_name", None)
        except Exception as error:
            frame.error = error
        return tile

    def _in_batches(self, tiles: Iterator[_Tile], outputs: bool, patient: bool) -> Iterator[_Tile]:
        """Each tile once it has run. The oldest runs when its batch is full, or too much waits."""
        waiting: deque[_Tile] = deque()
        ended = False
        while waiting or not ended:
            if waiting and waiting[0].input is None:
                yield waiting.popleft()
            elif waiting and (batch := self._due_batch(waiting, ended, patient)):
                self._run(batch, outputs)
            elif tile := next(tiles, None):
                waiting.append(tile)
            else:
                ended = True

    def _due_batch(self, waiting: deque[_Tile], ended: bool, patient: bool) -> list[_Tile]:
        shape, size = self._padded_shape(waiting[0]), self._batch_size(waiting[0])
        alike = [tile for tile in waiting if self._padded_shape(tile) == shape]
        crowded = len(waiting) >= _BATCHES_HELD * size
        crowded |= sum(tile.held_bytes for tile in waiting) > BYTES_AHEAD
        ended |= not patient and waiting[-1].box == waiting[-1].all_boxes[-1]
        return alike[:size] if ended or crowded or len(alike) >= size else []

    def _padded_shape(self, tile: _Tile) -> list[int]:
        sides = tile.input.get("resize_to", tile.input["image"].shape[1:]) if tile.input else ()
        return [-(-side // self._padding) * self._padding for side in sides]

    def _batch_size(self, tile: _Tile) -> int:
        if self.cfg.TEST.BATCH_SIZE:
            return self._largest_batch
        (height, width), (x0, y0, x1, y1) = self._padded_shape(tile), tile.box
        # Some models' outputs have the size of the original.
        pixels = max(height * width, (x1 - x0) * (y1 - y0))
        return max(min(self._batch_pixels // pixels, self._largest_batch), 1)

    def _run(self, batch: list[_Tile], outputs: bool) -> None:
        """A batch that fails is run again in halves, until the image that is at fault is alone."""
        try:
            inputs = [tile.input for tile in batch if tile.input]
            for tile, output in zip(batch, run_model(self.model, self.cfg, inputs), strict=True):
                tile.detections = self._records(output)
                tile.output = output if outputs else None
                if tile.colour:
                    tile.blanks[tile.colour] = copy.deepcopy(tile.detections)
        except Exception as error:  # An odd image can make a model raise almost anything.
            if len(batch) == 1:
                batch[0].frame.error, batch[0].input = error, None
                return
            if isinstance(error, torch.OutOfMemoryError):
                self._largest_batch = len(batch) // 2
                logger.warning("%d images at once do not fit in memory; trying half", len(batch))
        else:
            for tile in batch:
                tile.input = None
            return
        # Out here, the failed attempt's tensors have been freed.
        self._run(batch[: len(batch) // 2], outputs)
        self._run(batch[len(batch) // 2 :], outputs)

    def _records(self, output: dict[str, Any]) -> list[Detection]:
        """The output's instances stay in step with the records."""
        detections, overlap = to_detections(output), self.cfg.TEST.MASK_NMS_THRESH
        if overlap and "instances" in output and detections and "segmentation" in detections[0]:
            order = suppress_duplicates(detections, overlap)
            detections = [detections[place] for place in order]
            output["instances"] = output["instances"][torch.tensor(order)]
            output["instances"].scores = torch.tensor([d["score"] for d in detections])
        return detections
