"""``panet predict``."""

import logging
import math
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


def _one_ahead(items: Iterator[Any], thread: ThreadPoolExecutor) -> Iterator[Any]:
    coming = thread.submit(next, items, None)
    while (item := coming.result()) is not None:
        coming = thread.submit(next, items, None)
        yield item


def _predictor(args: Namespace) -> Predictor:
    settings = ["TEST.TILE.SIZE", args.tile] * bool(args.tile)
    cfg = load_config(args.config) if args.config else None
    predictor = Predictor(
        args.model, [*settings, *args.settings], cfg=cfg, threshold=args.threshold
    )
    if unknown := set(args.classes or ()) - set(predictor.classes):
        raise ValueError(f"--classes has {sorted(unknown)}; the model's are {predictor.classes}")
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
    saved = args.save or ["overlays", "results", *["label-maps"] * predictor.family.semantic]
    saved.sort(key=lambda name: name == "overlays")  # Last, since it draws on the frame itself.
    # Results keep the model's own low threshold, which scoring needs; people want fewer.
    for_people = predictor.family.confident if args.threshold is None else -math.inf
    floors = {name: -math.inf if name == "results" else for_people for name in saved}
    output.mkdir(parents=True, exist_ok=True)
    done = failures = objects = 0
    with ExitStack() as stack:
        writers = {name: stack.enter_context(WRITERS[name](output, predictor)) for name in floors}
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
                found = predictor.detect(frame.bgr, str(frame.source.path))
                detections = [d for d in found if d["class_index"] in wanted]
                written.result()  # At most one frame waits, so memory stays flat.
                written = writing.submit(write, frame, detections)
                objects += sum(d["score"] >= max(floors.values()) for d in detections)
                done += 1
            status = 1 if failures else 0
        except KeyboardInterrupt:
            logger.warning("Stopped; the outputs hold the images that were done")
            status = 130
        written.result()
    kind = "class areas" if predictor.family.semantic else "objects"
    logger.info("%d %s in %d images; see %s", objects, kind, done, output)
    return status
