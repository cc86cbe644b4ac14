"""``panet predict``."""

import json
import logging
from argparse import Namespace
from pathlib import Path

from PIL import Image

from ..config import load_config
from ..data.images import read_image
from ..data.inputs import gather_inputs
from ..engine.predictor import Predictor
from ..files import atomic_write
from ..progress import progress_bar
from ..report.overlay import draw

__all__ = ["run"]

logger = logging.getLogger(__name__)
_DRAWN_FROM = 0.5


def run(args: Namespace) -> int:
    output = Path(args.output)
    inputs = gather_inputs([Path(name) for name in args.inputs], output)
    settings = args.settings
    if args.threshold is not None:
        settings = ["MODEL.ROI_HEADS.SCORE_THRESH_TEST", args.threshold, *settings]
    predictor = Predictor(
        args.model, settings, cfg=load_config(args.config) if args.config else None
    )
    output.mkdir(parents=True, exist_ok=True)
    failures = count = 0
    with atomic_write(output / "predictions.json") as results:
        results.write(b"[")
        for item in progress_bar(inputs, "predicting"):
            try:
                image = read_image(item.path)
            except ValueError as error:
                logger.error("%s", error)
                failures += 1
                continue
            detections = predictor.detect(image)
            for detection in detections:
                index = detection["class_index"]
                entry = {
                    "image_id": item.image_id,
                    "file_name": item.name,
                    "category_id": predictor.card.category_ids[index],
                    "category": predictor.classes[index],
                    **{key: value for key, value in detection.items() if key != "class_index"},
                }
                results.write((",\n" if count else "\n").encode() + json.dumps(entry).encode())
                count += 1
            lowest = _DRAWN_FROM if args.threshold is None else args.threshold
            picture = draw(
                image, [d for d in detections if d["score"] >= lowest], predictor.classes
            )
            target = output / "overlays" / f"{item.stem}.jpg"
            target.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture[..., ::-1]).save(target, quality=92)
        results.write(b"\n]\n")
    logger.info("%d objects in %d images; see %s", count, len(inputs) - failures, output)
    return 1 if failures else 0
