import csv
import json
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
import torch
from helpers import edit_coco

from panet_d2 import Predictor, read_dataset
from panet_d2.data.dataset import annotation_area
from panet_d2.data.shapes import rle_box
from panet_d2.data.writers import FORMATS
from panet_d2.inference.detections import class_areas
from panet_d2.inference.tiling import JoinedAreas, JoinedObjects, tiles_of
from panet_d2.masks.rle import from_label_map, paint
from panet_d2.prediction.predict import predict

EVERYTHING = ["overlays", "results", "dataset", "label-maps", "csv"]


def test_the_outputs_agree_with_each_other(panet, trained, shapes, tmp_path):
    content = torch.load(trained / "model_final.pth")
    content["panet_d2"]["classes"] = ["=cmd()", "007", "Dreieck ü"]
    torch.save(content, tmp_path / "model.pth")
    words = ["predict", tmp_path / "model.pth", shapes, "--output", tmp_path, "--save", *EVERYTHING]
    assert panet(*words).status == 0
    confident = [r for r in json.loads((tmp_path / "predictions.json").read_text()) if r["counted"]]
    rows = table(tmp_path / "instances.csv")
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


def table(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_counts_follow_the_checkpoints_thresholds_whatever_is_saved(trained, data, tmp_path):
    content, model = torch.load(trained / "model_final.pth"), tmp_path / "model.pth"
    content["panet_d2"]["thresholds"] = [0.5, 0.5, 2.0]
    torch.save(content, model)
    cv2.imwrite(data / "blank.png", np.zeros((96, 128, 3), np.uint8))
    out, every = tmp_path / "out", predict(model, data, tmp_path / "all", threshold=0.5)
    expected = {name: count for name, count in every.counts.items() if name != "triangle"}
    assert every.counts["triangle"] and expected
    for save in ("results", "overlays", "counts"):
        assert predict(model, data, out, save=save).counts == expected
    rows, results = table(out / "counts.csv"), Predictor(model)(data)
    assert [int(row["total"]) for row in rows] == [len(result["instances"]) for result in results]
    assert [int(row["disc"]) for row in rows] == [r.counts.get("disc", 0) for r in results]
    assert len(rows) == 5 and {row["triangle"] for row in rows} == {"0"}


def test_counts_that_the_models_limit_cuts_short_are_named(panet, trained, shapes, tmp_path):
    words = ["predict", trained, shapes, "--output", tmp_path, "--save", "counts"]
    assert "too low" not in panet(*words).err
    assert panet(*words, "TEST.DETECTIONS_PER_IMAGE", 1).err.count("counts may be too low") == 1


def test_suppression_keeps_instances_and_records_together(trained, shapes):
    loose = ["MODEL.ROI_HEADS.NMS_THRESH_TEST", 0.95, "TEST.MASK_NMS_THRESH"]
    plain, suppressed = (
        Predictor(trained, [*loose, overlap], threshold=0.5)(shapes) for overlap in (0.0, 0.1)
    )
    counts = [sum(len(result.objects) for result in results) for results in (plain, suppressed)]
    assert counts[0] > counts[1] == len(read_dataset(shapes).objects())
    for result in suppressed:
        instances = result["instances"]
        assert instances.scores.tolist() == [d["score"] for d in result.objects]
        assert instances.pred_boxes.tensor[:, 0].tolist() == [d["bbox"][0] for d in result.objects]


@pytest.mark.parametrize("format", FORMATS)
def test_a_dataset_in_any_format_reads_back(format, panet, trained, shapes, tmp_path):
    assert panet("predict", trained, shapes, "--output", tmp_path, "--format", format).status == 0
    dataset = read_dataset(tmp_path / "dataset").require_usable()
    found = [r for r in json.loads((tmp_path / "predictions.json").read_text()) if r["counted"]]
    written = [(dataset.classes[a["category_id"]], annotation_area(a)) for a in dataset.objects()]
    assert len(dataset.records) == 4 and [name for name, _ in written] == [
        r["category"] for r in found
    ]
    assert [area for _, area in written] == pytest.approx(
        list(map(annotation_area, found)), rel=0.03
    )


@pytest.mark.parametrize("size", [(128, 96), (131, 97)])
def test_a_tracked_video_is_h264_of_its_own_size(size, panet, trained, shapes, tmp_path):
    image = cv2.resize(cv2.imread(shapes / "0001.jpg"), size)
    with av.open(tmp_path / "clip.mkv", "w") as file:
        stream = file.add_stream(
            "ffv1", Fraction(30000, 1001), width=size[0], height=size[1], pix_fmt="bgr0"
        )
        for frame in [av.VideoFrame.from_ndarray(image, "bgr24")] * 5 + [None]:
            file.mux(stream.encode(frame and frame.reformat(format="bgr0")))
    words = ["predict", trained, tmp_path / "clip.mkv", "--output", tmp_path / "out", "--track"]
    done = panet(*words, "--save", "overlays", "tracks", "csv")
    *_, last = Predictor(trained, threshold=0.5).stream(tmp_path / "clip.mkv", track=True)
    ids = sorted(last["instances"].track_ids.tolist())
    assert ids and last.distinct == last.counts and f"{len(ids)} distinct objects in 5" in done.err
    tracks = table(tmp_path / "out/tracks.csv")
    assert [(int(row["track"]), row["frames"]) for row in tracks] == [(n, "5") for n in ids]
    assert {int(row["track"]) for row in table(tmp_path / "out/instances.csv")} == set(ids)
    with av.open(tmp_path / "out/overlays/clip.mp4") as file:
        stream = file.streams.video[0]
        assert (stream.codec_context.name, stream.width, stream.height) == ("h264", *size)
        assert float(stream.average_rate) == pytest.approx(29.97, abs=0.01)
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(stream)]
    assert len(frames) == 5 and np.abs(frames[-1] - np.asarray(last.draw(), int)).mean() < 8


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
