"""``panet predict``."""

import itertools
import logging
import math
import os
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..config import load_config
from ..data.inputs import Frame, Input, count_frames, gather_inputs, read_frames
from ..inference.detections import Detection
from ..inference.predictor import Predictor
from ..output_folder import OutputFolder
from ..prediction.outputs import OUTPUTS, Write
from ..prediction.sink import Sink, is_disk_full
from ..progress import progress_bar
from ..signals import Interrupted, StopRequests

__all__ = ["run"]

logger = logging.getLogger(__name__)
_DATASET = OUTPUTS["dataset"].entry  # It is there to be corrected, so it is never replaced.
_UNFINISHED = "unfinished"


def _one_ahead(items: Iterator[Any], thread: Executor) -> Iterator[Any]:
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


class _Job:
    """Predicts frame after frame into a sink, and counts what came of it."""

    def __init__(self, args: Namespace) -> None:
        self.predictor = predictor = _predictor(args)
        names = args.classes or predictor.classes
        self._wanted = {index for index, name in enumerate(predictor.classes) if name in names}
        saved = args.save or ["overlays", "results", *["label-maps"] * predictor.family.semantic]
        # Results keep the model's own low threshold, which scoring needs; people want fewer.
        for_people = predictor.family.confident if args.threshold is None else -math.inf
        self.floors = {
            name: -math.inf if name == "results" else for_people
            for name in OUTPUTS
            if name in saved
        }
        self.done = self.objects = 0
        self.failed: set[str] = set()
        self.stop: BaseException | None = None  # a signal, or a full disk

    def run(self, inputs: list[Input], sink: Sink, requests: StopRequests) -> None:
        """The outputs are whole afterwards, however it ends."""
        self._sink = sink
        self._writers: dict[str, Write] = {}
        with ExitStack() as outputs:
            for name in self.floors:
                entry, writer = OUTPUTS[name]
                self._writers[name] = outputs.enter_context(writer(sink, entry, self.predictor))
            # Only this thread is interrupted, so a frame that is being written is finished.
            with ThreadPoolExecutor(1) as reading, ThreadPoolExecutor(1) as writing:
                try:
                    with requests.interrupting():
                        self._predict(inputs, reading, writing)
                except Interrupted as stop:
                    self.stop = self.stop or stop
            sink.free_reserve()
            try:
                outputs.close()
            except OSError as error:
                self.stop = error

    def _predict(self, inputs: list[Input], reading: Executor, writing: Executor) -> None:
        written: Future | None = None
        frames = read_frames(inputs, pages_are_channels=self.predictor.cfg.INPUT.PAGES_ARE_CHANNELS)
        bar = progress_bar(_one_ahead(frames, reading), "predicting", total=count_frames(inputs))
        for frame in bar:
            if isinstance(frame, ValueError):
                self._fail(str(frame), str(frame))
                continue
            if frame.number == 0:
                bar.total += frame.pages - 1
            try:
                found = self.predictor.detect_as_read(frame.pixels, str(frame.source.path))
            except Exception as error:  # An odd image can make a model raise almost anything.
                self._fail(f"Cannot predict on {frame}: {error}", str(frame.source.path))
                continue
            if written:
                written.result()  # At most one frame waits, so memory stays flat.
            if self.stop:
                return
            written = writing.submit(self._write, frame, found)

    def _write(self, frame: Frame, found: list[Detection]) -> None:
        detections = [d for d in found if d["class_index"] in self._wanted]
        try:
            with self._sink.frame():
                for name, write in self._writers.items():
                    write(frame, [d for d in detections if d["score"] >= self.floors[name]])
        except Exception as error:
            if is_disk_full(error):
                self.stop = error
            else:
                self._fail(f"Cannot write the outputs of {frame}: {error}", str(frame.source.path))
        else:
            self.objects += sum(d["score"] >= max(self.floors.values()) for d in detections)
            self.done += 1

    def _fail(self, message: str, file: str) -> None:
        logger.error("%s", message)
        self.failed.add(file)


def run(args: Namespace) -> int:
    with OutputFolder(args.output, "predict") as folder:
        earlier = [entry for entry in folder.entries() if entry != _DATASET]
        inputs = _inputs([Path(name) for name in args.inputs], folder)
        job = _Job(args)
        entries = [OUTPUTS[name].entry for name in job.floors]
        if _DATASET in entries and any((folder.path / _DATASET).glob("*")):
            raise ValueError(
                f"{folder.path / _DATASET} exists, and may hold corrections; move it, or choose "
                "another --output"
            )
        folder.require_free([*entries, *earlier, *[_UNFINISHED] * bool(earlier)])
        with StopRequests() as requests:  # No signal may cut the closing of the outputs short.
            job.run(inputs, Sink(folder.draft), requests)
            place = _publish(folder, job, earlier)
    return _report(job, place)


def _inputs(sources: list[Path], folder: OutputFolder) -> list[Input]:
    """Earlier outputs are no inputs, except a dataset that is asked for."""
    outputs = folder.files()
    for entry, source in itertools.product(folder.entries(), sources):
        if source.resolve().is_relative_to((folder.path / entry).resolve()):
            if entry != _DATASET:
                raise ValueError(f"The outputs would overwrite {source}; choose another --output")
            outputs = [path for path in outputs if not path.is_relative_to(folder.path / entry)]
    return gather_inputs(sources, outputs)


def _publish(folder: OutputFolder, job: _Job, earlier: list[str]) -> str:
    """Returns where the work is, in words."""
    if not job.done:
        return f"nothing in {folder.path} has changed"
    if not (job.stop and earlier):
        folder.publish(keep=[_DATASET])
        return f"see {folder.path}" + ", whose earlier predictions they replace" * bool(earlier)
    # Work that was cut short must not take the place of an earlier result.
    aside = folder.draft.rename(folder.draft.with_name(_UNFINISHED))
    os.renames(aside, folder.draft / _UNFINISHED)
    folder.publish(keep={_DATASET, *earlier} - {_UNFINISHED})
    return f"see {folder.path / _UNFINISHED}. The earlier predictions beside it are unchanged"


def _report(job: _Job, place: str) -> int:
    kind = "class areas" if job.predictor.family.semantic else "objects"
    summary = f"{job.objects} {kind} in {job.done} images; {place}"
    if job.failed:
        logger.error("%d of the input files could not be done", len(job.failed))
    if isinstance(job.stop, Interrupted):
        raise Interrupted(f"{job.stop}, with {summary}", job.stop.number)
    if job.stop:
        raise OSError(f"{job.stop}. Stopped with {summary}") from job.stop
    logger.info("%s", summary)
    return 1 if job.failed else 0
