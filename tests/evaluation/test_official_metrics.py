import copy
import json

import miniatures
import numpy as np
import pycocotools.mask as mask_util
import pytest
from miniatures import guesses, save
from PIL import Image

from panet_d2 import read_dataset
from panet_d2.comparison.resampling import bootstrap_weights, resampled_scores
from panet_d2.data.semantic import as_task, label_map
from panet_d2.evaluation.results import read_results
from panet_d2.evaluation.scoring import headline, score, score_as_read
from panet_d2.inference.detections import class_areas
from panet_d2.inference.overlay import labels_as_detections

# What lvis 0.5.3 and panopticapi give on the files of ``miniatures``. Neither installs beside
# today's numpy.
LVIS = {
    "AP": 27.0449726,
    "AP50": 41.8341721,
    "AP75": 32.9087959,
    "APs": 25.375815,
    "APm": 78.5208333,
    "APr": 25.31362,
    "APc": 35.9348732,
    "APf": 20.7521008,
}
PANOPTIC = {
    "PQ": 54.7821542,
    "SQ": 71.9189704,
    "RQ": 75.8923866,
    "PQ_th": 50.1910607,
    "SQ_th": 71.2049004,
    "RQ_th": 70.2290765,
    "PQ_st": 61.6687943,
    "SQ_st": 72.9900755,
    "RQ_st": 84.3873518,
}


def score_results(path, dataset, voc=False):
    return score_as_read(dataset, read_results(path, dataset), voc=voc)


def subset(scores, expected):
    return {key: scores[key] for key in expected}


def test_boxes_and_sizes_are_the_files_own(tmp_path):
    content = miniatures.coco_content(tmp_path, [{"id": 1, "name": "a"}], np.random.RandomState(0))
    for annotation in content["annotations"]:
        x, y, width, height = annotation["bbox"]
        annotation.update(bbox=[x, y, width + 3, height + 3], score=1)
    path = save(tmp_path / "annotations.json", content)
    scores = score_results(
        save(tmp_path / "r" / "r.json", content["annotations"]), read_dataset(path)
    )
    assert scores["bbox"]["AP"] == scores["segm"]["AP"] == 100


def test_lvis_scores_equal_its_own_librarys(tmp_path):
    path, results = miniatures.lvis(tmp_path, np.random.RandomState(0))
    dataset, results = read_dataset(path).require_usable(), save(tmp_path / "r/r.json", results)
    scores = score_results(results, dataset)["segm"]
    assert subset(scores, LVIS) == pytest.approx(LVIS, abs=1e-6)
    weights = bootstrap_weights(len(dataset.records), 1)
    resampled = resampled_scores(dataset, read_results(results, dataset), "segm", weights).scores
    assert {key: resampled[key][0] for key in LVIS} == pytest.approx(LVIS, abs=1e-6)


def test_panoptic_quality_equals_panopticapis(tmp_path):
    path, results = miniatures.panoptic(tmp_path, np.random.RandomState(0))
    scores = score_results(results, read_dataset(path).require_usable())
    assert subset(scores["panoptic_seg"], PANOPTIC) == pytest.approx(PANOPTIC, abs=1e-6)
    assert headline(scores) == ("panoptic_seg PQ", scores["panoptic_seg"]["PQ"])


def test_overlapping_detections_become_segments(tmp_path):
    dataset = read_dataset(miniatures.panoptic(tmp_path, np.random.RandomState(0))[0])
    detections = []
    for record in dataset.records:
        perfect = [{**d, "score": 0.9} for d in labels_as_detections(record)]
        duplicates = [{**d, "score": 0.6} for d in perfect]
        doubtful = {**perfect[-1], "class_index": 0, "score": 0.4}
        detections.append([doubtful, *duplicates, *perfect])
    assert score(dataset, detections, ["panoptic_seg"])["panoptic_seg"]["PQ"] == 100


@pytest.fixture
def cityscapes(tmp_path, monkeypatch):
    """Its own scripts write into the working folder, and need a function that numpy dropped."""
    miniatures.cityscapes(tmp_path / "datasets", np.random.RandomState(0), count=8)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(np, "in1d", np.isin, raising=False)
    return tmp_path / "datasets/cityscapes"


def settings_of(module, **values):
    settings = copy.copy(module.args)
    vars(settings).update(quiet=True, JSONOutput=False, **values)
    return settings


@pytest.mark.parametrize("source", ["folder", "cityscapes_fine_instance_seg_val"])
def test_cityscapes_masks_score_as_in_its_own_scripts(source, cityscapes, tmp_path, monkeypatch):
    from cityscapesscripts.evaluation import evalInstanceLevelSemanticLabeling as official

    monkeypatch.setattr(official, "writeDict2JSON", lambda *_: None)  # It fails on numpy 2.
    dataset = read_dataset(cityscapes if source == "folder" else source).part("val")
    random, results, lists = np.random.RandomState(1), [], []
    maps = sorted(map(str, cityscapes.glob("gtFine/val/*/*instanceIds.png")))
    for frame, file in enumerate(maps):
        ids, lines = np.array(Image.open(file)), ""
        masks = [(v // 1000 if v // 1000 in (24, 33) else 26, ids == v) for v in np.unique(ids)]
        for guess in guesses(random, masks, [24, 26, 33]):
            name = f"{len(results)}.png"
            save(tmp_path / name, mask_util.decode(guess["segmentation"]).copy())
            lines += f"{name} {guess['category_id']} {guess['score']}\n"
            image = f"lindau_{frame:06d}_000019_leftImg8bit.png"
            label = official.id2label[guess["category_id"]].name
            results.append({**guess, "file_name": image, "category": label})
        lists.append(str(save(tmp_path / f"{frame}.txt", lines)))
    own = settings_of(official, predictionPath=str(tmp_path), gtInstancesFile="truths.json")
    theirs = official.evaluateImgLists(lists, maps, own)["averages"]
    expected = {"AP": theirs["allAp"], "AP50": theirs["allAp50%"]}
    expected |= {f"AP-{name}": figures["ap"] for name, figures in theirs["classes"].items()}
    scores = score_results(save(tmp_path / "results.json", results), dataset)["segm"]
    assert scores == pytest.approx({k: 100 * v for k, v in expected.items()}, nan_ok=True)
    assert 5 < scores["AP"] < 95


def test_cityscapes_detections_that_are_all_ignored_score_zero(cityscapes):
    dataset = read_dataset(cityscapes).part("val")
    groups = [
        labels_as_detections(
            {**r, "annotations": [{**a, "iscrowd": 0} for a in r["annotations"] if a["iscrowd"]]}
        )
        for r in dataset.records
    ]
    assert any(groups) and score(dataset, groups, ["segm"])["segm"]["AP-car"] == 0


def test_cityscapes_pixels_score_as_in_its_own_scripts(cityscapes, tmp_path):
    from cityscapesscripts.evaluation import evalPixelLevelSemanticLabeling as official

    dataset = read_dataset("cityscapes_fine_sem_seg_val").require_usable()
    label_ids = np.array([official.name2label[name].id for name in dataset.classes], np.uint8)
    detections, truths, predictions = [], [], []
    for number, record in enumerate(dataset.records):
        truths.append(record["instance_ids_file"].replace("instanceIds", "labelIds"))
        train_ids = np.array(Image.open(truths[-1].replace("labelIds", "labelTrainIds")))
        predicted = np.roll(train_ids.clip(0, 14), 3, 1)  # Bicycles and void become trucks.
        detections.append(class_areas(predicted))
        predictions.append(str(save(tmp_path / f"{number}.png", label_ids[predicted])))
    theirs = official.evaluateImgLists(predictions, truths, settings_of(official, exportFile="a/b"))
    expected = {
        "mIoU": theirs["averageScoreClasses"],
        "iIoU": theirs["averageScoreInstClasses"],
        "IoU_sup": theirs["averageScoreCategories"],
        "iIoU_sup": theirs["averageScoreInstCategories"],
        "IoU-truck": 0,
    }
    scores = score(dataset, detections, ["sem_seg"])["sem_seg"]
    assert subset(scores, expected) == pytest.approx({k: 100 * v for k, v in expected.items()})


def test_cityscapes_objects_as_areas_are_not_scored_against_its_stuff(cityscapes):
    dataset = as_task(read_dataset(cityscapes).part("val"), semantic=True)
    maps = (label_map(record, 0, 0) for record in dataset.records)
    assert score(dataset, list(map(class_areas, maps)), ["sem_seg"])["sem_seg"]["mIoU"] == 100


def test_ids_are_those_of_the_validation_file_whatever_the_training_file_lists(panet, tmp_path):
    for split, names in (("train", "ab"), ("val", "ba")):
        categories = [{"id": i, "name": name} for i, name in enumerate(names, start=1)]
        random = np.random.RandomState(len(split))
        content = miniatures.coco_content(tmp_path / "d" / split, categories, random)
        save(tmp_path / "d" / split / "annotations.json", content)
    results = save(tmp_path / "r.json", [{**a, "score": 1} for a in content["annotations"]])
    for data in ("d", "d/val"):
        done = panet("eval", "--predictions", results, "--data", tmp_path / data, "--json")
        assert json.loads(done.out)["segm"]["AP"] == 100


def test_compare_gives_the_official_figure_beside_its_own(cityscapes, panet, tmp_path):
    dataset = read_dataset(cityscapes).part("val")
    results = [
        {**d, "file_name": r["file_name"], "category": dataset.classes[d["class_index"]]}
        for r in dataset.records
        for d in labels_as_detections(r)
    ]
    files = save(tmp_path / "a.json", results), save(tmp_path / "b.json", [])
    done = panet("compare", *files, "--val", cityscapes, "--output", tmp_path / "out")
    assert "By Cityscapes' rules, the scores are: a.json 100.0, b.json 0.0." in done.out
