import contextlib
import io
import json

import numpy as np
import pycocotools.mask as mask_util
import pytest
from helpers import ROOT, edit_coco
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from panet_d2.masks.rle import from_label_map, to_rle

SAMPLE = ROOT.parent / "shared/data/coco_sample"


def noisy_results(truth):
    random, results = np.random.default_rng(0), []
    for annotation in list(truth.anns.values()) * 2:
        mask = np.roll(truth.annToMask(annotation), random.integers(-3, 4, 2), (0, 1))
        rle = to_rle(mask_util.encode(np.asfortranarray(mask)), *mask.shape)
        ids = {key: annotation[key] for key in ("image_id", "category_id")}
        results.append({**ids, "segmentation": rle, "score": round(random.random(), 1)})
    return results


def complete(content):
    for annotation in content["annotations"]:
        mask = annotation["segmentation"]
        annotation.update(area=int(mask_util.area(mask)), bbox=mask_util.toBbox(mask).tolist())
        annotation["iscrowd"] = int(annotation["id"] == 2)


@pytest.fixture
def scored(panet, tmp_path):
    def run(results, data):
        (tmp_path / "results.json").write_text(json.dumps(results))
        done = panet("eval", "--predictions", tmp_path / "results.json", "--data", data, "--json")
        return json.loads(done.out) if done.status == 0 else done.err

    return run


@pytest.mark.parametrize("real", [False, True])
def test_equals_pycocotools(real, data, scored):
    if real and not SAMPLE.is_dir():
        pytest.skip("COCO images are not part of the repository")
    path = SAMPLE / "annotations.json" if real else edit_coco(data, complete)
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(path)
        results, expected = noisy_results(truth), {}
        for task in ("bbox", "segm"):
            fields = [
                {**r, "bbox": mask_util.toBbox(r["segmentation"]).tolist()}
                if task == "bbox"
                else dict(r)
                for r in results
            ]
            matches = COCOeval(truth, truth.loadRes(fields), task)
            matches.evaluate(), matches.accumulate(), matches.summarize()
            expected[task] = [100 * value if value >= 0 else None for value in matches.stats[:6]]
    for task, scores in scored(results, path).items():
        assert list(scores.values())[:6] == pytest.approx(expected[task], abs=1e-9)
        assert 5 < scores["AP"] < 95


def perfect(path):
    return [
        {**annotation, "score": 1} for annotation in json.loads(path.read_text())["annotations"]
    ]


def test_300_objects_and_annotation_id_zero_score_100(data, scored):
    def crowd(content):
        labels = np.kron(np.arange(12 * 32).reshape(12, 32), np.ones((8, 4), int))
        ids = {"image_id": 1, "category_id": 1}
        content["annotations"] = [
            {**ids, "id": i, "segmentation": m} for i, m in from_label_map(labels)
        ][:300]

    path = edit_coco(data, crowd)
    scores = scored(perfect(path), path)
    assert scores["segm"]["AP"] == scores["bbox"]["AP"] == 100


def test_no_detections_score_zero(shapes, scored):
    scores = scored([], shapes)
    assert scores["bbox"]["AP"] == scores["segm"]["AP50"] == scores["segm"]["AP-disc"] == 0


@pytest.mark.parametrize("change", [{"image_id": 77}, {"category_id": 77}])
def test_foreign_ids_are_refused(change, shapes, scored):
    results = perfect(shapes / "annotations.json")
    results[1].update(change)
    message = scored(results, shapes)
    assert "detection number 2" in message and "77" in message
