import csv
import json

import cv2
import numpy as np
import pytest
import torch
from helpers import edit_coco

from panet_d2 import Predictor, read_dataset
from panet_d2.data.shapes import rle_box
from panet_d2.inference.detections import class_areas
from panet_d2.inference.tiling import JoinedAreas, JoinedObjects, tiles_of
from panet_d2.masks.rle import from_label_map, paint

EVERYTHING = ["overlays", "results", "dataset", "label-maps", "csv"]


def test_the_outputs_agree_with_each_other(panet, trained, shapes, tmp_path):
    content = torch.load(trained / "model_final.pth")
    content["panet_d2"]["classes"] = ["=cmd()", "007", "Dreieck ü"]
    torch.save(content, tmp_path / "model.pth")
    words = ["predict", tmp_path / "model.pth", shapes, "--output", tmp_path, "--save", *EVERYTHING]
    assert panet(*words).status == 0
    confident = [
        r for r in json.loads((tmp_path / "predictions.json").read_text()) if r["score"] >= 0.5
    ]
    with (tmp_path / "instances.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    dataset = read_dataset(tmp_path / "dataset").require_usable()
    assert len(rows) == len(confident) == len(dataset.objects()) > 4
    assert {row["class"] for row in rows} == {"'=cmd()", "'007", "Dreieck ü"}

    best = cv2.imread(tmp_path / "label_maps/0001.png", cv2.IMREAD_UNCHANGED) == 1
    expected = [best.sum(), *np.argwhere(best).mean(0)[::-1] + 0.5]
    assert [float(rows[0][key]) for key in ("area", "centroid_x", "centroid_y")] == pytest.approx(
        expected, abs=0.01
    )
    assert "may hold corrections" in panet(*words).err


def test_a_threshold_and_a_class_filter(panet, trained, shapes, tmp_path):
    words = ["predict", trained, shapes, "--output", tmp_path]
    panet(*words, "--classes", "disc", "--threshold", 0.6)
    results = json.loads((tmp_path / "predictions.json").read_text())
    assert {r["category"] for r in results} == {"disc"} and min(r["score"] for r in results) >= 0.6
    assert "the model's are" in panet(*words, "--classes", "Disc").err
    assert "from 0 to 1" in panet(*words, "--threshold", 50).err


def test_a_video_gives_a_video_and_a_result_for_each_frame(panet, trained, shapes, tmp_path):
    clip = cv2.VideoWriter(tmp_path / "clip.avi", cv2.VideoWriter.fourcc(*"MJPG"), 12, (128, 96))
    for path in sorted(shapes.glob("*.jpg")):
        clip.write(cv2.imread(path))
    clip.release()
    (tmp_path / "bad.mp4").write_text("not a video")
    done = panet("predict", trained, tmp_path, "--output", tmp_path / "out")
    assert done.status == 1 and "bad.mp4" in done.err
    results = json.loads((tmp_path / "out/predictions.json").read_text())
    assert {result["frame"] for result in results} == {0, 1, 2, 3}
    drawn = cv2.VideoCapture(tmp_path / "out/overlays/clip.mp4")
    assert (drawn.get(cv2.CAP_PROP_FRAME_COUNT), drawn.get(cv2.CAP_PROP_FPS)) == (4, 12)


def perfect(tile):
    """Finds what it sees of every object, each of which is painted in a value of its own."""
    masks = [rle for value, rle in from_label_map(tile) if value]
    boxes = ([x0, y0, x1 - x0, y1 - y0] for x0, y0, x1, y1 in map(rle_box, masks))
    return [
        {"class_index": 0, "score": 0.9, "bbox": b, "segmentation": m}
        for b, m in zip(boxes, masks, strict=True)
    ]


def in_tiles(joiner, detect, labels):
    tiles = tiles_of(labels.shape, 64, 0.25)
    joined = joiner(tiles)
    for x0, y0, x1, y1 in tiles:
        joined.add((x0, y0, x1, y1), detect(labels[y0:y1, x0:x1]))
    return joined.detections()


@pytest.mark.parametrize("seed", range(3))
def test_tiles_give_every_object_once_and_whole(seed):
    random, labels = np.random.default_rng(seed), np.zeros((230, 310), np.uint8)
    cv2.rectangle(labels, (5, 100), (300, 106), 200, -1)  # It crosses every seam.
    for value in range(1, 40):
        disc = (
            cv2.circle(
                np.zeros_like(labels),
                random.integers(0, (310, 230)).tolist(),
                int(random.integers(3, 22)),
                1,
                -1,
            )
            > 0
        )
        labels[disc] = labels[disc] if labels[disc].any() else value
    found = in_tiles(JoinedObjects, perfect, labels)
    assert sorted(d["segmentation"]["counts"] for d in found) == sorted(
        d["segmentation"]["counts"] for d in perfect(labels)
    )
    assert in_tiles(JoinedAreas, class_areas, labels) == class_areas(labels)


def test_the_commands_and_the_predictor_take_tiles(panet, trained, data):
    mosaic = np.hstack([cv2.imread(data / f"000{n}.jpg") for n in (1, 2)])
    cv2.imwrite(data / "mosaic.png", mosaic)

    def side_by_side(content):
        content["images"] = [{"id": 1, "file_name": "mosaic.png"}]
        content["annotations"] = [a for a in content["annotations"] if a["image_id"] <= 2]
        for a in content["annotations"]:
            canvas = np.zeros((96, 256), np.uint8)
            paint(canvas[:, 128 * (a["image_id"] - 1) :], [(1, a["segmentation"])])
            a.update(image_id=1, segmentation=dict(from_label_map(canvas))[1])

    edit_coco(data, side_by_side)
    assert (
        json.loads(panet("eval", trained, "--data", data, "--tile", 128, "--json").out)["segm"][
            "AP50"
        ]
        > 60
    )
    found = Predictor(trained, ["TEST.TILE.SIZE", 128])(mosaic)["instances"]
    assert found.pred_masks.shape[1:] == (96, 256) and found.pred_masks[:, :, 128:].any()
