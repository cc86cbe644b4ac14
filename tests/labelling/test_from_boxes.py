"""``panet label``. One test runs SAM itself; in the others, whatever is bright is the object."""

import os
import signal

import cv2
import numpy as np
import pycocotools.mask as mask_util
import pytest
from scenes import save

from panet_d2 import read_dataset
from panet_d2.labelling.from_boxes import label_dataset
from panet_d2.labelling.sam import BoxSegmenter
from panet_d2.masks.rle import from_bitmap, to_rle

pytest.importorskip("transformers")


def discs(root, circles, size=(96, 128), images=1):
    """A YOLO set with a box round each circle. Returns the true masks."""
    y, x = np.indices(size) + 0.5
    masks = [np.hypot(x - cx, y - cy) < radius for cx, cy, radius in circles]
    boxes = np.array([[cx, cy, 2 * r, 2 * r] for cx, cy, r in circles]) / (size[::-1] * 2)
    for number in range(images):
        save(root / f"{number}.png", np.uint8(np.any(masks, 0) * 200 + number))
        save(root / f"{number}.txt", "\n".join(f"0 {' '.join(map(str, box))}" for box in boxes))
    return [from_bitmap(mask) for mask in masks]


def overlaps(folder, truth):
    objects = read_dataset(folder).require_usable().objects()
    made = [to_rle(annotation["segmentation"], *truth[0]["size"]) for annotation in objects]
    return mask_util.iou(made, truth, [0] * len(truth)).diagonal()


@pytest.fixture
def bright(tmp_path, monkeypatch):
    """The folder of the stand-in model. ``BoxSegmenter.views`` has the size of each view."""

    def logits(self, view, boxes):
        self.views.append(view.shape[:2])
        coarse = cv2.resize(np.float32(view[..., 0]), (256, 256), interpolation=cv2.INTER_AREA)
        return [coarse - 101] * len(boxes)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(BoxSegmenter, "_logits", logits)
    monkeypatch.setattr(BoxSegmenter, "views", [], raising=False)
    save(tmp_path / "sam/config.json", {"model_type": "sam2"})
    save(tmp_path / "sam/model.safetensors", "weights")
    return tmp_path / "sam"


def test_sam_finds_the_discs(tmp_path, panet):
    try:
        BoxSegmenter()
    except ValueError as error:
        pytest.skip(str(error))
    truth = discs(tmp_path / "boxes", [(30, 40, 20), (90, 60, 14)])
    done = panet("label", tmp_path / "boxes", "--output", tmp_path / "masks")
    assert done.status == 0 and "2 model-labelled masks" in done.err, done.err
    assert overlaps(tmp_path / "masks", truth).min() > 0.9  # A box would score 0.79.
    assert "sam2.1-hiera-tiny" in read_dataset(tmp_path / "masks").model_labelled


def test_small_objects_in_a_large_image_get_a_closer_view(bright, tmp_path):
    circles = [(8, 8, 7), (500, 500, 7), (530, 520, 7), (1990, 1100, 7), (1200, 600, 300)]
    truth = discs(tmp_path / "boxes", circles, (1110, 2000))
    assert label_dataset(tmp_path / "boxes", tmp_path / "masks", model=bright).masks == 5
    assert overlaps(tmp_path / "masks", truth).min() > 0.9
    assert len(BoxSegmenter.views) == 4 and (1110, 2000) in BoxSegmenter.views


def test_a_stopped_job_keeps_what_it_has_done(bright, tmp_path, panet, monkeypatch):
    discs(tmp_path / "boxes", [(30, 40, 20)], images=4)
    command = ["label", tmp_path / "boxes", "--output", tmp_path / "masks", "--model", bright]
    plain = BoxSegmenter._logits

    def stopping(self, *arguments):
        if len(self.views) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return plain(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(BoxSegmenter, "_logits", stopping)
        done = panet(*command)
    assert done.status == 143 and "2 of 4 images are done" in done.err
    assert not (tmp_path / "masks").exists()
    assert panet(*command).status == 0 and len(BoxSegmenter.views) == 4
    save(tmp_path / "boxes/3.txt", "0 .25 .4 .3 .4")
    assert panet(*command).status == 0 and len(BoxSegmenter.views) == 5
    save(bright / "model.safetensors", "other weights")
    assert panet(*command).status == 0 and len(BoxSegmenter.views) == 9


def test_masks_are_kept_and_failures_are_named(bright, tmp_path):
    discs(tmp_path / "boxes", [(30, 40, 20)])
    lines = ["0 .1 .1 .2 .1 .2 .2", "0 .8 .8 .2 .2", "0 .5 .5 .9 .9"]
    save(tmp_path / "boxes/0.txt", "\n".join(lines))
    done = label_dataset(tmp_path / "boxes", tmp_path / "masks", model=bright)
    assert [f.examples for f in done.findings] == [["0.png, object 2"], ["0.png, object 3"]]
    kept, empty, _ = read_dataset(tmp_path / "masks").objects()
    assert len(kept["segmentation"][0]) == 6 and "segmentation" not in empty and done.masks == 1


def test_rectangles_count_as_boxes_and_real_masks_do_not(bright, tmp_path, panet):
    truth = discs(tmp_path / "boxes", [(30, 40, 20)])
    box = {"label": "disc", "shape_type": "rectangle", "points": [[10, 20], [50, 60]]}
    save(tmp_path / "boxes/0.json", {"shapes": [box]})
    assert "`panet label`" in panet("check", tmp_path / "boxes").out
    label_dataset(tmp_path / "boxes", tmp_path / "masks", "labelme", model=bright)
    assert overlaps(tmp_path / "masks", truth).min() > 0.95
    with pytest.raises(ValueError, match="has a mask already"):
        label_dataset(tmp_path / "masks", tmp_path / "again", model=bright)
    assert label_dataset(tmp_path / "masks", tmp_path / "again", model=bright, replace=True).masks
