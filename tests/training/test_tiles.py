"""Small objects in large images are learnt and found in tiles."""

import json
from pathlib import Path

import cv2
import numpy as np
import pycocotools.mask as mask_util
import pytest
import tifffile
from helpers import TINY, pairs, recipe_for

import panet_d2
from panet_d2.data.images import read_record_image
from panet_d2.data.tiles import cut_into_tiles
from panet_d2.masks.rle import from_bitmap, to_rle


def scatter(folder, side, radius, count, bands=3):
    """Two dark images with bright discs, every other one as RLE."""
    folder.mkdir()
    random, images, annotations = np.random.default_rng(0), [], []
    for number in range(2):
        pixels = random.integers(0, 60, (side, side, 1), np.uint8).repeat(bands, 2)
        cells = random.permutation((side // (3 * radius)) ** 2)[:count]
        for index, place in enumerate(zip(*divmod(cells, side // (3 * radius)), strict=True)):
            x, y = (np.array(place) * 3 + 1.5) * radius
            turns = np.linspace(0, 2 * np.pi, 16, endpoint=False)
            outline = [(np.c_[np.cos(turns), np.sin(turns)] * radius + [x, y]).ravel().tolist()]
            mask = mask_util.decode(to_rle(outline, side, side)).astype(bool)
            pixels[mask] = 200 + np.arange(bands)
            shape = from_bitmap(mask) if index % 2 else outline
            annotations.append({"image_id": number, "category_id": 1, "segmentation": shape})
        name = f"{number}.png" if bands == 3 else f"{number}.tif"
        if bands == 3:
            cv2.imwrite(folder / name, pixels)
        else:
            tifffile.imwrite(folder / name, pixels.transpose(2, 0, 1), photometric="minisblack")
        images.append({"id": number, "file_name": name, "height": side, "width": side})
    content = {
        "images": images,
        "annotations": annotations,
        "categories": [{"id": 1, "name": "dot"}],
    }
    (folder / "annotations.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize("bands", [3, 4, 5])
def test_tiles_show_each_object_whole_and_label_what_they_show(bands, tmp_path):
    dataset = panet_d2.read_dataset(scatter(tmp_path / "set", 500, 8, 60, bands))
    tiles = cut_into_tiles(dataset, 100)
    areas = []
    for record in tiles.records:
        pixels, labelled = read_record_image(record), np.zeros((100, 100), bool)
        for annotation in record["annotations"]:
            mask = mask_util.decode(rle := to_rle(annotation["segmentation"], 100, 100)) > 0
            x, y, width, height = mask_util.toBbox(rle)
            assert annotation["bbox"] == pytest.approx([x, y, x + width, y + height], abs=1)
            assert (pixels[mask] == 200 + np.arange(bands)).all()
            labelled |= mask
            areas.append(mask.sum())
        unlabelled = ((pixels[..., 0] >= 200) & ~labelled).astype(np.uint8)
        slivers = cv2.connectedComponentsWithStats(unlabelled)[2][1:, cv2.CC_STAT_AREA]
        assert (slivers < 0.25 * np.pi * 8**2).all()
    assert sum(area > 190 for area in areas) >= 120 and min(areas) < 150
    assert any(not record["annotations"] for record in tiles.records) and len(tiles.records) < 70
    folder = Path(tiles.records[0]["file_name"]).parent
    del tiles
    assert not folder.exists()


def test_the_recipe_cuts_only_where_objects_would_vanish(panet, shapes, config_file, tmp_path):
    def chosen(data, settings=None):
        cfg = recipe_for({"DATASETS.TRAIN": data, "MODEL.DEVICE": "cpu"} | (settings or {}))
        return cfg.INPUT.TILE_SIZE, cfg.TEST.TILE.SIZE, cfg.INPUT.MIN_SIZE_TEST

    tiny = scatter(tmp_path / "tiny", 1600, 8, 4)
    assert chosen(tiny) == (256, 256, 384)
    assert chosen(scatter(tmp_path / "large", 1600, 60, 4)) == (0, 0, 512)
    assert chosen(shapes)[0] == 0 and chosen(tiny, {"INPUT.TILE_SIZE": 0})[0] == 0
    done = panet("train", "--data", tiny, "--val", tiny, "--config", config_file, "--dry-run")
    assert "shrinks to 1 px" in done.err


def test_a_model_trained_on_tiles_needs_no_flag_afterwards(panet, tmp_path):
    data, run = scatter(tmp_path / "set", 400, 10, 20), tmp_path / "run"
    settings = {k: v for k, v in TINY.items() if "NUM_CLASSES" not in k} | {"INPUT.TILE_SIZE": 96}
    words = ["--data", data, "--val", data, "--config", "quick/panet", "--output", run]
    done = panet("train", *words, *pairs(settings | {"SOLVER.MAX_ITER": 70}))
    assert done.status == 0, done.err
    panet_d2.export(run, tmp_path / "model.onnx")
    for model in (run, tmp_path / "model.onnx"):
        assert panet_d2.evaluate(model, data)["segm"]["AP50"] > 80
    assert len(panet_d2.Predictor(run).detect(data / "0.png")) == pytest.approx(20, abs=3)
