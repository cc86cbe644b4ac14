"""``panet bench`` as one call: from a model and some images to a report of timings."""

import importlib.util
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ..config import apply_overrides, load_config, on_gpu
from ..data.dataset import Dataset, Record, objects_in
from ..data.images import read_record_image
from ..data.splits import read_checked
from ..data.synthetic import generate_shapes
from ..inference.detections import detect, model_input
from ..inference.onnx_model import OnnxModel, is_onnx
from ..modeling.families import family_of
from ..weights.checkpoint import read_checkpoint
from ..weights.settings import describe
from .contenders import CONTENDERS, usual_contenders
from .timing import benchmark, describe_machine
from .workload import Case

__all__ = ["PUBLISHED_PANET", "batches_to_time", "bench", "config_of", "labelled_images"]

PUBLISHED_PANET = "COCO/panet_R_50_2x"


def bench(
    model: str | None = None,
    *,
    config: str | None = None,
    settings: dict[str, Any] | None = None,
    dataset: Dataset | None = None,
    sizes: Sequence[tuple[int, int]] | None = None,
    batches: Sequence[int] | None = None,
    modes: Sequence[str] | None = None,
    contenders: Sequence[str] | None = None,
    runs: int | None = None,
) -> dict[str, Any]:
    """Time a checkpoint, run folder, ONNX file or config beside its peers.

    Args:
        dataset: labelled images to run on. By default, generated ones.
        sizes: each a short side, and a limit on the long one.
        contenders: some of ``CONTENDERS``. By default, all that do the model's job.
        runs: the batches timed in each case.
    """
    sizes, batches = sizes or ((800, 1333), (320, 512)), batches or (1, 2)
    modes = modes or ("inference", "training")
    source = config or model or PUBLISHED_PANET
    is_weights = model and Path(model).exists() and Path(model).suffix not in (".yaml", ".yml")
    weights = str(model) if is_weights else ""
    exported = OnnxModel(weights) if is_onnx(weights) else None
    cfg = exported.source_cfg if exported else config_of(source, weights)
    apply_overrides(cfg, (settings or {}) | ({"MODEL.DEVICE": "cpu"} if exported else {}))
    names, runs = _contenders(cfg, contenders), batches_to_time(cfg, runs)
    if min(batches) < 1:
        raise ValueError("--batches must be at least 1")
    with labelled_images(dataset) as records:
        if exported:
            cases = _as_exported(exported, records[: runs * max(batches)], batches)
        else:
            wanted = itertools.product(modes, sizes, batches)
            cases = [Case(mode == "training", size, batch) for mode, size, batch in wanted]
        results = benchmark(cfg, weights, records, names=names, cases=cases, runs=runs)
    return {
        "model": source,
        "data": str(dataset.source) if dataset else "generated shapes",
        "machine": describe_machine(cfg.MODEL.DEVICE),
        "work": {"proposals": cases[0].proposals, "detections": cases[0].detections, "runs": runs},
        "results": results,
    }


def batches_to_time(cfg: CfgNode, runs: int | None) -> int:
    if runs is not None and runs < 1:
        raise ValueError("--runs must be at least 1")
    return runs or (10 if on_gpu(cfg) else 3)


@contextmanager
def labelled_images(dataset: Dataset | None) -> Iterator[list[Record]]:
    """Those whose objects have masks. Generated images last as long as the context."""
    with tempfile.TemporaryDirectory() as scratch:
        if dataset is None:
            dataset = read_checked(str(generate_shapes(Path(scratch), 8, size=(427, 640), most=12)))
        records = [
            record
            for record in dataset.records
            if objects_in(record) and all("segmentation" in a for a in record["annotations"])
        ]
        if not records:
            raise ValueError(f"{dataset.source} has no image whose objects have masks")
        yield records


def config_of(source: str, weights: str) -> CfgNode:
    """``source`` is a config, or else the same as ``weights``."""
    if source != weights:
        return load_config(source)
    if card := describe(read_checkpoint(weights)):
        return card.cfg
    raise ValueError(f"{weights} carries no config; give its --config")


def _contenders(cfg: CfgNode, names: Sequence[str] | None) -> list[str]:
    if unknown := set(names or ()) - set(CONTENDERS):
        raise ValueError(f"--models has {sorted(unknown)}; choose from {list(CONTENDERS)}")
    if "ultralytics" in (names or ()) and not importlib.util.find_spec("ultralytics"):
        raise ValueError("--models has ultralytics, which is not installed")
    family = family_of(cfg)
    # Only another instance segmentor is a peer of Mask R-CNN.
    alone = family.semantic or family.staged
    return list(names or (("ours", "plain") if alone else usual_contenders(cfg.MODEL.DEVICE)))


def _as_exported(model: OnnxModel, records: list[Record], batches: Sequence[int]) -> list[Case]:
    """An ONNX file's work cannot be fixed, so the others get its size, proposals and detections."""
    cfg, run_cfg = model.source_cfg, model.card.cfg
    found = [
        len(detect(model, run_cfg, [model_input(run_cfg, read_record_image(r))])[0])
        for r in records
    ]
    size = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
    count = max(round(sum(found) / len(found)), 1)
    return [Case(False, size, batch, cfg.MODEL.RPN.POST_NMS_TOPK_TEST, count) for batch in batches]
