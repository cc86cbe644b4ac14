"""``panet bench --targets``: the speeds that this package aims for, measured beside its peers."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from detectron2.config import CfgNode

from ..config import apply_overrides, on_gpu
from ..data.dataset import Dataset, Record
from ..evaluation.loop import evaluate
from ..inference.build import load_model
from .report import PUBLISHED_PANET, batches_to_time, config_of, labelled_images
from .timing import benchmark, describe_machine
from .workload import Case

__all__ = ["measure_targets"]

_LARGE, _SMALL = (800, 1333), (320, 512)
_DEFAULT_MODEL = "auto/panet"
_AP_TARGET = 0.1


@dataclass(frozen=True)
class Target:
    """Our time over the fastest peer's should be at most ``ratio``.

    Attributes:
        span: the part of the time that counts, as a key of :func:`_seconds`.
        of_default_model: or else of the published PANet.
    """

    what: str
    case: Case
    ratio: float
    span: str = "network"
    ours: tuple[str, ...] = ("ours", "compiled")
    peers: tuple[str, ...] = ("detectron2", "mixed")
    of_default_model: bool = False


_ON_CPU: dict[str, Any] = {"ours": ("ours",), "peers": ("detectron2",)}
TARGETS = {
    "cuda": (
        Target("Inference, network, 1 image", Case(False, _LARGE, 1), 0.4),
        Target("Inference, network, 8 images", Case(False, _LARGE, 8), 0.7),
        Target("Training step, 2 images", Case(True, _LARGE, 2), 0.5),
        Target("Training step, 8 images", Case(True, _LARGE, 8), 0.7),
        Target("File to RLE, 32 images", Case(False, _LARGE, 32, folder=True), 0.2, "file"),
        Target(
            "The default model at 640 px, image to masks",
            Case(False, (640, 640), 1),
            0.5,
            "image",
            peers=("ultralytics",),
            of_default_model=True,
        ),
    ),
    "cpu": (
        Target("Inference, network, 800×1333", Case(False, _LARGE, 1), 0.6, **_ON_CPU),
        Target("Inference, network, 320×512", Case(False, _SMALL, 2), 0.9, **_ON_CPU),
    ),
}


def measure_targets(
    model: str | None = None,
    *,
    settings: dict[str, Any] | None = None,
    dataset: Dataset | None = None,
    runs: int | None = None,
) -> dict[str, Any]:
    """Every target for this device. What cannot be measured here is None, with a note.

    Args:
        model: a run of ``panet train``, to stand for the default model. With a ``dataset``, its
            mask AP on the fast path is also compared with that on the plain path in float32.
    """
    published = config_of(PUBLISHED_PANET, "")
    default = config_of(model or _DEFAULT_MODEL, model or "")
    for cfg in (published, default):
        apply_overrides(cfg, settings or {})
    device, runs = published.MODEL.DEVICE, batches_to_time(published, runs)
    with labelled_images(dataset) as records:
        speed = [
            _measure(target, default, model or "", records, runs)
            if target.of_default_model
            else _measure(target, published, "", records, runs)
            for target in TARGETS["cuda" if on_gpu(published) else "cpu"]
        ]
    accuracy = _mask_aps(model, dataset, settings or {}) if model and dataset else None
    return {"machine": describe_machine(device), "speed": speed, "accuracy": accuracy}


def _seconds(result: dict[str, Any]) -> dict[str, float]:
    return {
        "network": result["network_seconds"],
        "image": result["seconds"] - result["stages"].get("read", 0),
        "file": result["seconds"],
    }


def _measure(
    target: Target, cfg: CfgNode, weights: str, records: Sequence[Record], runs: int
) -> dict[str, Any]:
    missing = () if importlib.util.find_spec("ultralytics") else ("ultralytics",)
    peers = [name for name in target.peers if name not in missing]
    results = benchmark(
        cfg, weights, records, names=[*target.ours, *peers], cases=[target.case], runs=runs
    )
    seconds = {result["model"]: _seconds(result)[target.span] for result in results}
    fastest = min((seconds[name] for name in peers), default=None)
    return {
        "what": target.what,
        "target": target.ratio,
        "note": "" if peers else f"{target.peers[0]} is not installed",
        "models": [
            {
                "model": result["model"],
                "seconds": seconds[result["model"]],
                "ratio": seconds[result["model"]] / fastest if fastest else None,
                "peak_memory_mb": result["peak_memory_mb"],
                "counts": result["counts"],
            }
            for result in results
        ],
    }


def _mask_aps(model: str, dataset: Dataset, settings: dict[str, Any]) -> dict[str, float]:
    paths = {"fast": {}, "plain": {"SPEED.ACCELERATE": False, "SPEED.PRECISION": "float32"}}
    aps = {}
    for name, speed in paths.items():
        scores = evaluate(*load_model(model, settings | speed), dataset)
        if "segm" not in scores:
            raise ValueError(f"{model} has no mask AP on {dataset.source}")
        aps[name] = scores["segm"]["AP"]
    return aps | {"target": _AP_TARGET}
