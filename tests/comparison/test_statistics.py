import contextlib
import io

import faster_coco_eval as faster
import numpy as np
import pycocotools.mask as mask_util
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from panet_d2 import read_dataset
from panet_d2.comparison.intervals import difference
from panet_d2.comparison.resampling import bootstrap_weights, resampled_scores
from panet_d2.data.dataset import Dataset, annotation_area
from panet_d2.data.synthetic import generate_shapes
from panet_d2.evaluation import scoring
from panet_d2.evaluation.errors import image_errors
from panet_d2.evaluation.matching import Matches, match_detections
from panet_d2.inference.overlay import labels_as_detections
from panet_d2.masks.rle import from_bitmap


def jittered(record, random):
    detections = []
    for truth in labels_as_detections(record) * 2:
        rle = from_bitmap(
            np.roll(mask_util.decode(truth["segmentation"]), random.integers(-6, 7, 2), (0, 1))
        )
        wrong = {"class_index": int(random.integers(3))} if random.random() < 0.2 else {}
        detections.append({**truth, **wrong, "segmentation": rle, "score": random.random()})
    return detections


def pycocotools_stats(records, detections, task="segm"):
    """For boundaries, which pycocotools lacks, faster-coco-eval's own."""
    index, evaluation = (
        (COCO, COCOeval) if task == "segm" else (faster.COCO, faster.COCOeval_faster)
    )
    truth, results = index(), []
    truth.dataset = {
        "info": {},
        "images": [],
        "annotations": [],
        "categories": [{"id": i} for i in range(3)],
    }
    for image, (record, found) in enumerate(zip(records, detections, strict=True)):
        truth.dataset["images"].append(
            {"id": image, "height": record["height"], "width": record["width"]}
        )
        for annotation in record["annotations"]:
            ids = {"id": len(truth.dataset["annotations"]) + 1, "image_id": image}
            truth.dataset["annotations"].append(
                {**annotation, **ids, "area": annotation_area(annotation)}
            )
        results += [
            {
                "image_id": image,
                "category_id": d["class_index"],
                "score": d["score"],
                "segmentation": d["segmentation"],
            }
            for d in found
        ]
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        matches = evaluation(truth, truth.loadRes(results), task)
        matches.evaluate(), matches.accumulate(), matches.summarize()
    return [100 * value if value >= 0 else np.nan for value in matches.stats[:6]]


@pytest.mark.parametrize("private_name", ["there", "gone"])
def test_each_resample_equals_pycocotools_on_those_images(private_name, tmp_path, monkeypatch):
    if private_name == "gone":
        evaluate = Matches.evaluate
        monkeypatch.setattr(
            Matches, "evaluate", lambda m: (evaluate(m), vars(m).pop("_evalImgs_cpp"))
        )
    dataset, random = read_dataset(generate_shapes(tmp_path, 25)), np.random.default_rng(0)
    dataset.records[0]["annotations"][0]["iscrowd"] = 1
    detections = [jittered(record, random) for record in dataset.records]
    detections[3], dataset.records[4]["annotations"] = [], []
    weights = bootstrap_weights(25, 2)
    scores = np.array(list(resampled_scores(dataset, detections, "segm", weights).scores.values()))
    for column, counts in enumerate(weights.T.astype(int)):
        chosen = np.repeat(np.arange(25), counts)
        expected = pycocotools_stats(
            [dataset.records[i] for i in chosen], [detections[i] for i in chosen]
        )
        np.testing.assert_allclose(scores[:6, column], expected, atol=1e-9)
    assert (
        10
        < resampled_scores(dataset, detections, "boundary", weights).scores["AP50"][0]
        < scores[1, 0]
    )


def test_boundary_scores_equal_the_librarys(tmp_path):
    random = np.random.default_rng(0)
    dataset = read_dataset(generate_shapes(tmp_path, 25))
    dataset.records[0]["annotations"][0]["iscrowd"] = 1
    for record in dataset.records[::2]:  # Objects that overlap give a detection several choices.
        twins = [d for d in jittered(record, random) if d["score"] > 0.5]
        record["annotations"] += [
            {"category_id": d["class_index"], "iscrowd": 0, "bbox": [0, 0, 1, 1]}
            | {"segmentation": d["segmentation"]}
            for d in twins
        ]
    detections = [jittered(r, random) + jittered(r, random) for r in dataset.records]
    ours = scoring.score(dataset, detections, ["boundary", "segm"])
    theirs = pycocotools_stats(dataset.records, detections, "boundary")
    np.testing.assert_allclose(list(ours["boundary"].values())[:6], theirs, atol=1e-9)
    assert 1 < theirs[0] < ours["segm"]["AP"]


@pytest.mark.parametrize(
    ("seeds", "by_image", "by_seed", "by_both"),
    [(3, 5, 0.8, 5), (3, 1, 2, 1), (3, 8, 0, 3), (3, 0, 0, 8), (5, 5, 0.8, 5), (1, 5, 0, 5)],
)
def test_intervals_cover_at_about_their_stated_rate(seeds, by_image, by_seed, by_both):
    random, weights, covered = np.random.default_rng(0), bootstrap_weights(60, 300) / 60, 0
    for _ in range(600):
        gains = 1.5 + random.normal(0, by_image, 60) + random.normal(0, by_seed, (seeds, 1))
        scores = (gains + random.normal(0, by_both, (seeds, 60))) @ weights
        interval = difference(scores, np.zeros_like(scores))
        covered += interval["low"] <= 1.5 <= interval["high"]
    assert 0.91 <= covered / 600 <= 0.99


def test_errors_are_told_apart():
    def truth(x, kind=0):
        return {"bbox": [x, 0, x + 10, 10], "category_id": kind, "iscrowd": 0}

    def found(x, score=0.9):
        return {"bbox": [x, 0, 10, 10], "class_index": 0, "score": score}

    record = {"annotations": [truth(0), truth(20, kind=1), truth(40), truth(60)]}
    counts, quality = image_errors(
        Dataset("", [record], ["a", "b"], {}),
        record,
        [found(0), found(1, 0.8), found(20), found(46), found(90)],
        False,
    )
    assert counts == dict.fromkeys(
        ("correct", "duplicate", "class", "localisation", "background", "missed"), 1
    )
    assert quality == pytest.approx(1 / (1 + (4 + 3) / 2))


def test_matching_costs_nothing_for_classes_that_an_image_lacks(shapes):
    dataset, random = read_dataset(shapes), np.random.default_rng(0)
    detections = [jittered(record, random) for record in dataset.records]
    before = scoring.score(dataset, detections, ["segm"])["segm"]["AP"]
    dataset.classes += [f"unused {number}" for number in range(1000)]
    assert sum(len(m.ious) for m in match_detections(dataset, detections, "segm")) <= 3 * 4
    assert scoring.score(dataset, detections, ["segm"])["segm"]["AP"] == pytest.approx(before)
