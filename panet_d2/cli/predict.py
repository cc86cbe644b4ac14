"""``panet predict``."""

import logging
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..config import load_config
from ..data.inputs import Frame, count_frames, gather_inputs, read_frames
from ..engine.detections import Detection
from ..engine.predictor import Predictor
from ..progress import progress_bar
from ..report.outputs import FOLDERS, WRITERS

__all__ = ["run"]

logger = logging.getLogger(__name__)
# Results keep the model's own low threshold, which scoring needs; people want fewer.
_FOR_PEOPLE = 0.5


def _one_ahead(items: Iterator[Any], thread: ThreadPoolExecutor) -> Iterator[Any]:
    coming = thread.submit(next, items, None)
    while (item := coming.result()) is not None:
        coming = thread.submit(next, items, None)
        yield item


def _predictor(args: Namespace) -> Predictor:
    settings = ["TEST.TILE.SIZE", args.tile] * bool(args.tile)
    if args.threshold is not None:
        if not 0 <= args.threshold <= 1:
            raise ValueError(f"--threshold is {args.threshold}; it must be from 0 to 1")
        settings += ["MODEL.ROI_HEADS.SCORE_THRESH_TEST", args.threshold]
    cfg = load_config(args.config) if args.config else None
    predictor = Predictor(args.model, [*settings, *args.settings], cfg=cfg)
    if unknown := set(args.classes or ()) - set(predictor.classes):
        raise ValueError(f"--classes has {sorted(unknown)}; the model's are {predictor.classes}")
    if "label-maps" in args.save and not predictor.cfg.MODEL.MASK_ON:
        raise ValueError("--save label-maps needs a model that predicts masks")
    return predictor


def run(args: Namespace) -> int:
    output = Path(args.output)
    inputs = gather_inputs(
        [Path(name) for name in args.inputs], [output / name for name in FOLDERS]
    )
    predictor = _predictor(args)
    wanted = {
        index for index, name in enumerate(predictor.classes) if name in (args.classes or [name])
    }
    floors = dict.fromkeys(args.save, args.threshold or 0)
    if args.threshold is None:
        floors |= {name: _FOR_PEOPLE for name in floors if name != "results"}
    output.mkdir(parents=True, exist_ok=True)
    done = failures = objects = 0
    with ExitStack() as stack:
        writers = {
            name: stack.enter_context(WRITERS[name](output, predictor.card)) for name in floors
        }
        reading, writing = (stack.enter_context(ThreadPoolExecutor(1)) for _ in range(2))

        def write(frame: Frame, detections: list[Detection]) -> None:
            for name, writer in writers.items():
                writer(frame, [d for d in detections if d["score"] >= floors[name]])

        written: Future = writing.submit(bool)
        frames = _one_ahead(read_frames(inputs), reading)
        try:
            for frame in progress_bar(frames, "predicting", total=count_frames(inputs)):
                if isinstance(frame, ValueError):
                    logger.error("%s", frame)
                    failures += 1
                    continue
                detections = [d for d in predictor.detect(frame.bgr) if d["class_index"] in wanted]
                written.result()  # At most one frame waits, so memory stays flat.
                written = writing.submit(write, frame, detections)
                objects += sum(d["score"] >= max(floors.values()) for d in detections)
                done += 1
            status = 1 if failures else 0
        except KeyboardInterrupt:
            logger.warning("Stopped; the outputs hold the images that were done")
            status = 130
        written.result()
    logger.info("%d objects in %d images; see %s", objects, done, output)
    return status
