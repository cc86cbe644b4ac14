"""``predict``: from files to a folder of outputs, which is whole however the work ends."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ..choices import one_of
from ..config import given_config, parse_overrides, with_options
from ..data.inputs import Frame, Input, count_frames, gather_inputs, read_frames
from ..data.sources import Paths, listed
from ..data.writers import FORMATS
from ..fast import compile_if_it_pays
from ..inference.detections import Detection
from ..inference.pipeline import Result
from ..inference.predictor import Predictor
from ..inference.tracking import TrackTable
from ..messages import on_screen
from ..output_folder import OutputFolder
from ..progress import progress_bar
from ..signals import Interrupted, StopRequests
from .outputs import OUTPUTS
from .sink import Request, Sink, Write, is_disk_full

__all__ = ["Predicted", "predict"]

logger = logging.getLogger(__name__)
_DATASET = OUTPUTS["dataset"].entry  # It is there to be corrected, so it is never replaced.
_UNFINISHED = "unfinished"


@dataclass
class Predicted:
    """What came of :func:`predict`. As text, it is the command's last line.

    Attributes:
        images: how many images, pages and frames are in the outputs.
        counts: the objects of each class in all of them; for a semantic model, its areas.
        distinct: when tracking, the distinct objects of each class.
        failed: for each file that could not be read, predicted or written, the reason.
        folder: where the outputs are, or None if no image was done.
    """

    images: int = 0
    counts: dict[str, int] = field(default_factory=Counter)
    distinct: dict[str, int] | None = None
    failed: dict[str, str] = field(default_factory=dict)
    folder: Path | None = None
    summary: str = ""

    def __str__(self) -> str:
        return self.summary


def predict(
    model: str | Path | Predictor,
    inputs: Paths,
    output: str | Path,
    *,
    save: str | Sequence[str] = (),
    format: str | None = None,
    track: bool = False,
    threshold: float | None = None,
    classes: str | Sequence[str] = (),
    tile: int | None = None,
    config: str | Path | CfgNode | None = None,
    settings: Mapping[str, Any] | Sequence[Any] = (),
) -> Predicted:
    """Find objects in images, folders and videos, and write them into ``output``.

    The arguments are those of ``panet predict``. A file that cannot be done is logged and named
    in the result. After Ctrl-C or on a full disk, what was done is saved, and the error is raised.
    """
    with on_screen(), OutputFolder(output, "predict") as folder:
        earlier = [entry for entry in folder.entries() if entry != _DATASET]
        files = _inputs([Path(name) for name in listed(inputs)], folder, track)
        if not isinstance(model, Predictor):
            overrides = with_options(parse_overrides(settings), {"TEST.TILE.SIZE": tile})
            model = Predictor(model, overrides, cfg=given_config(config), threshold=threshold)
            compile_if_it_pays(model.model, model.cfg, images=count_frames(files))
        elif settings or (threshold, tile, config) != (None, None, None):
            raise ValueError("A Predictor has its threshold, tiles and settings; give them to it")
        job = _Job(model, listed(save), listed(classes), format, track)
        entries = [OUTPUTS[name].entry for name in job.saved]
        if _DATASET in entries and any((folder.path / _DATASET).glob("*")):
            raise ValueError(
                f"{folder.path / _DATASET} exists, and may hold corrections; move it, or choose "
                "another --output"
            )
        folder.require_free([*entries, *earlier, *[_UNFINISHED] * bool(earlier)])
        with StopRequests() as requests:  # No signal may cut the closing of the outputs short.
            job.run(files, Sink(folder.draft), requests)
            place = _publish(folder, job, earlier)
    done = job.done
    done.counts = {name: done.counts[name] for name in model.classes if name in done.counts}
    if tracks := job.request.tracks:
        done.distinct = tracks.named_counts(model.classes)
    done.summary = f"{_in_words(done, model.family.semantic)}; {place}"
    if isinstance(job.stop, Interrupted):
        raise Interrupted(f"{job.stop}, with {done}", job.stop.number)
    if job.stop:
        raise OSError(f"{job.stop}. Stopped with {done}") from job.stop
    return done


def _in_words(done: Predicted, semantic: bool) -> str:
    if semantic:
        return f"{sum(done.counts.values())} class areas in {done.images} images"
    counts = Counter(done.counts if done.distinct is None else done.distinct)
    kind = "objects" if done.distinct is None else "distinct objects"
    parts = [f"{name}: {count}" for name, count in counts.most_common(10)]
    detail = f" ({', '.join(parts + ['...'] * (len(counts) > 10))})" if counts else ""
    return f"{counts.total()} {kind} in {done.images} images{detail}"


class _Job:
    """Predicts frame after frame into a sink, and counts what came of it."""

    def __init__(
        self,
        predictor: Predictor,
        save: list[str],
        classes: list[str],
        format: str | None,
        track: bool,
    ) -> None:
        if unknown := set(classes) - set(predictor.classes):
            raise ValueError(
                f"--classes has {sorted(unknown)}; the model's are {predictor.classes}"
            )
        wanted = [i for i, name in enumerate(predictor.classes) if name in classes or not classes]
        self.predictor, self._wanted = predictor, set(wanted)
        self.request = Request(predictor, wanted, format, TrackTable() if track else None)
        usual = ["overlays", "results", *["label-maps"] * predictor.family.semantic]
        asked = [
            one_of("--save", name, tuple(OUTPUTS)) for name in save or usual + ["tracks"] * track
        ]
        if format is not None:
            one_of("--format", format, FORMATS)
            asked.append("dataset")
        self.saved = [name for name in OUTPUTS if name in asked]
        self.done = Predicted()
        self.stop: BaseException | None = None  # a signal, or a full disk

    def run(self, inputs: list[Input], sink: Sink, requests: StopRequests) -> None:
        """The outputs are whole afterwards, however it ends."""
        self._sink = sink
        self._writers: dict[str, Write] = {}
        with ExitStack() as outputs:
            for name in self.saved:
                entry, writer = OUTPUTS[name]
                self._writers[name] = outputs.enter_context(writer(sink, entry, self.request))
            # Only this thread is interrupted, so a frame that is being written is finished.
            with ThreadPoolExecutor(1) as writing:
                try:
                    with requests.interrupting():
                        self._predict(inputs, writing)
                except Interrupted as stop:
                    self.stop = self.stop or stop
            sink.free_reserve()
            try:
                outputs.close()
            except OSError as error:
                self.stop = error

    def _predict(self, inputs: list[Input], writing: Executor) -> None:
        pipeline, as_channels = self.predictor.pipeline, self.predictor.cfg.INPUT.PAGES_ARE_CHANNELS
        frames = read_frames(inputs, pages_are_channels=as_channels, threads=pipeline.threads)
        results = (
            Result(frame, [d for d in detections if d["class_index"] in self._wanted])
            for frame, detections, _ in pipeline.run(frames)
        )
        done = self.predictor.tracked(results) if self.request.tracks else results
        bar = progress_bar(done, "predicting", total=count_frames(inputs))
        written: Future | None = None
        for frame, detections, _ in bar:
            if frame.number == 0:
                bar.total += frame.pages - 1
            if frame.error:  # The error of a file that cannot be read names it.
                self._fail(
                    frame, f"Cannot predict on {frame}: " * bool(frame.pixels.size), frame.error
                )
                continue
            if written:
                written.result()  # At most one frame waits, so memory stays flat.
            if self.stop:
                return
            written = writing.submit(self._write, frame, detections)

    def _write(self, frame: Frame, found: list[Detection]) -> None:
        objects = self.predictor.objects(frame, found)
        # Scoring needs the detections of low scores too, unless the user has set the threshold.
        results = found if self.predictor.threshold is None else objects
        try:
            with self._sink.frame():
                for name, write in self._writers.items():
                    write(frame, results if name == "results" else objects)
        except Exception as error:
            if is_disk_full(error):
                self.stop = error
            else:
                self._fail(frame, f"Cannot write the outputs of {frame}: ", error)
        else:
            for detection in objects:
                self.done.counts[self.predictor.classes[detection["class_index"]]] += 1
            if self.request.tracks:
                self.request.tracks.add(frame, objects)
            self.done.images += 1

    def _fail(self, frame: Frame, what: str, error: Exception) -> None:
        logger.error("%s%s", what, error)
        self.done.failed.setdefault(str(frame.source.path), f"{what}{error}")


def _inputs(sources: list[Path], folder: OutputFolder, in_sequence: bool) -> list[Input]:
    """Earlier outputs are no inputs, except a dataset that is asked for."""
    if not sources:
        raise ValueError("There is nothing to predict on; give a file or a folder")
    outputs = folder.files()
    for entry, source in itertools.product(folder.entries(), sources):
        if source.resolve().is_relative_to((folder.path / entry).resolve()):
            if entry != _DATASET:
                raise ValueError(f"The outputs would overwrite {source}; choose another --output")
            outputs = [path for path in outputs if not path.is_relative_to(folder.path / entry)]
    return gather_inputs(sources, outputs, in_sequence)


def _publish(folder: OutputFolder, job: _Job, earlier: list[str]) -> str:
    """Returns where the work is, in words."""
    if not job.done.images:
        return f"nothing in {folder.path} has changed"
    if not (job.stop and earlier):
        folder.publish(keep=[_DATASET])
        job.done.folder = folder.path
        return f"see {folder.path}" + ", whose earlier predictions they replace" * bool(earlier)
    # Work that was cut short must not take the place of an earlier result.
    aside = folder.draft.rename(folder.draft.with_name(_UNFINISHED))
    os.renames(aside, folder.draft / _UNFINISHED)
    folder.publish(keep={_DATASET, *earlier} - {_UNFINISHED})
    return f"see {folder.path / _UNFINISHED}. The earlier predictions beside it are unchanged"
