import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import edit_coco, tiny_config
from scenes import WRITERS, finding, noise, random_scenes, save, write_coco

from panet_d2 import read_dataset
from panet_d2.data.check import summarize
from panet_d2.data.holdout import hold_out, hold_out_by_name
from panet_d2.data.partition import named_splits
from panet_d2.data.splits import read_splits

TRIANGLE = [[2, 2], [20, 2], [20, 20]]


def labelled(path, pixels, label="a"):
    save(path.with_suffix(".png"), pixels)
    save(path.with_suffix(".json"), {"shapes": [{"label": label, "points": TRIANGLE}]})


def labelme(root, **counts):
    for folder, count in counts.items():
        for number in range(count):
            labelled(root / folder / str(number), noise([*f"{root}{folder}".encode(), number]))
    return root


def splits_of(*sets, **settings):
    cfg = tiny_config({"DATASETS.HOLDOUT": 0.2})
    cfg.defrost()
    cfg.DATASETS.update({"TRAIN": tuple(map(str, sets)), "TEST": (), **settings})
    return read_splits(cfg)


def folders(dataset, root):
    return [Path(record["file_name"]).relative_to(root).parts[0] for record in dataset.records]


def stems(dataset):
    return {Path(record["file_name"]).stem for record in dataset.records}


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        ("train1 train2 Validation test2017", "train train val test"),
        ("control test_1 test_2", "- - -"),
        ("train test_1 test-dev", "train test test"),
        ("stage1_train stage1_test drug_test", "train test -"),
        ("trainImages val_images all trainval", "train val - -"),
        ("contest latest values", "- - -"),
    ],
)
def test_names_that_stand_for_splits(names, splits):
    found = named_splits(names.split())
    assert [found.get(name, "-") for name in names.split()] == splits.split()


@pytest.mark.parametrize("above", ["", "all"])
@pytest.mark.parametrize("write", [w for w in WRITERS if "cityscapes" not in w.__name__])
def test_every_format_is_split_by_its_folders(write, above, tmp_path):
    root = tmp_path / above
    for seed, name in enumerate(["train1", "train2", "Valid", "test"]):
        write(root / name, random_scenes(seed))
    for path in root.glob("*/data.yaml"):  # YOLO's splits share one.
        (root / "data.yaml").write_text(path.read_text("utf-8-sig").replace("train:", "other:"))
        path.unlink()
    splits = splits_of(tmp_path)
    assert folders(splits.train, root) == ["train1"] * 4 + ["train2"] * 4
    assert folders(splits.val["val"], root) == ["Valid"] * 4
    files = [path for path in (root / "test").rglob("*") if path.is_file()]
    assert finding(splits.train, "test set").files_left_out == len(files)
    assert len(read_dataset(root / "test").require_usable().part("val").records) == 4


def test_test_images_are_on_neither_side_of_a_holdout(tmp_path):
    splits = splits_of(labelme(tmp_path, train=10, test=4))
    assert folders(splits.train, tmp_path) == ["train"] * 8
    assert folders(splits.val["holdout"], tmp_path) == ["train"] * 2


def test_trials_are_not_test_sets(tmp_path):
    for name in ("control", "test_1", "test_2"):
        save(tmp_path / f"images/{name}/a.png", noise(0))
        save(tmp_path / f"masks/{name}/a.png", np.eye(40, dtype=np.uint8))
    assert len(read_dataset(tmp_path).require_usable().records) == 3


def test_voc_heeds_all_its_lists(tmp_path):
    node = "<object><name>a</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax>"
    for name in "abcdef":
        save(tmp_path / f"JPEGImages/{name} 1.jpg", noise(ord(name)))
        save(
            tmp_path / f"Annotations/{name} 1.xml",
            f"<annotation>{node}</bndbox></object></annotation>",
        )
    lists = {"Main/train": "ab", "Main/val": "cd", "Main/test": "ef"}
    lists |= {"Segmentation/train": "a", "Segmentation/val": "b", "Segmentation/test": "e"}
    for name, listed in lists.items():
        save(tmp_path / f"ImageSets/{name}.txt", "".join(f"{n} 1\r\n" for n in listed))
    splits = splits_of(tmp_path)
    assert (stems(splits.train), stems(splits.val["val"])) == ({"a 1"}, {"b 1", "c 1", "d 1"})
    assert stems(read_dataset(tmp_path / "ImageSets/Main/test.txt")) == {"e 1", "f 1"}


@pytest.mark.parametrize(
    ("keys", "train", "val"),
    [
        ("train: images/a\nvalidation: images/b\ntest: images/c", "a", "b"),
        ("train: [images/a, images/b]\nvalid: images/c\ntest: images/gone", "ab", "c"),
        ("train: images\nval: images/b\ntest: images/c", "a", "b"),
        ("train: images\nval: images\ntest: images", "abc", "abc"),
    ],
)
def test_yolo_heeds_its_keys(keys, train, val, tmp_path):
    for name in "abc":
        save(tmp_path / f"images/{name}/{name}.jpg", noise(0))
        save(tmp_path / f"labels/{name}/{name}.txt", "1 .5 .5 .2 .2")
    save(tmp_path / "data.yaml", f"{keys}\nnc: 2")
    for source in (tmp_path, tmp_path / "data.yaml"):
        dataset = read_dataset(source).require_usable()
        assert (stems(dataset.part("train")), stems(dataset.part("val"))) == ({*train}, {*val})
        assert dataset.classes == ["0", "1"]


def test_coco_files_named_for_splits(data):
    for name, ids in {"train": (1, 2), "val": (3,), "test": (4,)}.items():
        edit_coco(
            data,
            lambda c, ids=ids: c.update(
                images=[image for image in c["images"] if image["id"] in ids],
                annotations=[a for a in c["annotations"] if a["image_id"] in ids],
            ),
            data / f"instances_{name}.json",
        )
    with pytest.raises(ValueError, match="several COCO files"):
        read_dataset(data)
    (data / "annotations.json").unlink()
    splits = splits_of(data)
    assert (stems(splits.train), stems(splits.val["val"])) == ({"0001", "0002"}, {"0003"})
    assert stems(read_dataset(data / "instances_test.json")) == {"0004"}


def test_one_coco_file_with_its_images_in_splits(data):
    def move(content):
        for image, name in zip(content["images"], ["train", "train", "val", "test"], strict=True):
            (data / name).mkdir(exist_ok=True)
            shutil.move(data / image["file_name"], data / name)
            image["file_name"] = f"{name}/{image['file_name']}"

    for source in (edit_coco(data, move), data):
        splits = splits_of(source)
        assert (stems(splits.train), stems(splits.val["val"])) == ({"0001", "0002"}, {"0003"})


def test_the_validation_part_keeps_its_own_ids(shapes, tmp_path):
    def renumber(content):
        for entry in content["categories"]:
            entry["id"] = 4 - entry["id"]

    for name in ("train", "val"):
        shutil.copytree(shapes, tmp_path / name)
    edit_coco(tmp_path / "val", renumber)
    part, alone = read_dataset(tmp_path).part("val"), read_dataset(tmp_path / "val")
    names = [{i: d.classes[k] for i, k in d.category_ids.items()} for d in (part, alone)]
    assert names[0] == names[1] == {1: "triangle", 2: "square", 3: "disc"}
    assert [record["image_id"] for record in part.records] == [1, 2, 3, 4]


def test_several_sets_share_a_holdout_and_keep_their_own_validation(tmp_path):
    labelme(tmp_path, old=5, new=5)
    splits = splits_of(tmp_path / "old", tmp_path / "new")
    assert (len(splits.train.records), len(splits.val["holdout"].records)) == (8, 2)
    labelme(tmp_path / "both", train=3, val=2)
    splits = splits_of(tmp_path / "old", tmp_path / "both")
    assert folders(splits.train, tmp_path) == ["old"] * 4 + ["both"] * 3
    held = splits.val["holdout"]
    assert sorted(folders(held, tmp_path)) == ["both", "both", "old"]
    assert len({record["image_id"] for record in held.records}) == 3


def test_each_set_has_its_own_masks(tmp_path):
    for name, count in (("one", 1), ("two", 2)):
        save(tmp_path / f"{name}/a.png", noise(count))
        save(tmp_path / f"{name} maps/a.png", np.diag(np.arange(40) % (count + 1)).astype(np.uint8))
    masks = {"TRAIN_MASKS": (f"{tmp_path}/one maps",), "TEST_MASKS": (f"{tmp_path}/two maps",)}
    splits = splits_of(tmp_path / "one", TEST=(str(tmp_path / "two"),), **masks)
    assert [len(d.objects()) for d in (splits.train, *splits.val.values())] == [20, 2]
    with pytest.raises(ValueError, match="1 folders for the 2 sets"):
        splits_of(tmp_path / "one", tmp_path / "two", **masks)


@pytest.mark.parametrize("link", [False, True])
def test_leaks_are_found_by_content(link, tmp_path, caplog):
    labelme(tmp_path, train=3)
    if link:
        (tmp_path / "val").symlink_to(tmp_path / "train")
    else:
        labelme(tmp_path, val=2)
        shutil.copy(tmp_path / "train/2.png", tmp_path / "val/0.png")
    splits_of(tmp_path)
    assert f"{3 if link else 1} validation images are also trained on" in caplog.text
    assert "training set too" in str(summarize(read_dataset(tmp_path))["findings"])


def test_unrelated_images_are_held_out_as_in_format_1(tmp_path):
    dataset = read_dataset(labelme(tmp_path, all=40))
    assert hold_out(dataset, 0.15) == hold_out_by_name(dataset, 0.15)
    assert stems(hold_out_by_name(dataset, 0.15)[1]) == {"0", "8", "33", "6", "18", "38"}


def test_copies_stay_on_one_side(tmp_path):
    for number in range(20):
        photo = cv2.resize(noise(number, 6, 6), (64, 64))
        labelled(tmp_path / f"{number} first", photo)
        labelled(tmp_path / f"{number} copy", photo)
        labelled(tmp_path / f"{number} smaller and darker", cv2.resize(photo, (48, 48)) // 2)
    sides = [{s.split()[0] for s in stems(d)} for d in hold_out(read_dataset(tmp_path), 0.2)]
    assert [len(side) for side in sides] == [16, 4]


def video(root, name, frames, seed):
    """A camera that pans by a pixel a frame, with sensor noise."""
    scene = cv2.resize(noise(seed, 8, 8 + frames // 8), (64 + frames, 64)) // 2
    for number in range(frames):
        grain = noise([seed, number], 64, 64) // 16
        labelled(root / f"{name}{number}", scene[:, number : number + 64] + grain)


def test_clips_stay_on_one_side(tmp_path):
    for seed, name in enumerate("abcdefg"):
        video(tmp_path, name, 8, seed)
    train, val = hold_out(read_dataset(tmp_path), 0.15)
    assert (len(train.records), len(val.records), len({s[0] for s in stems(val)})) == (48, 8, 1)


def test_one_long_video_is_cut_with_a_gap(tmp_path):
    video(tmp_path, "", 100, 0)
    train, val = ({*map(int, stems(part))} for part in hold_out(read_dataset(tmp_path), 0.15))
    assert len(val) == 15 and len(train) > 75
    assert min(abs(a - b) for a in train for b in val) > 1


def test_a_fixed_camera_does_not_make_one_group(tmp_path):
    scene, random = cv2.resize(noise(0, 4, 4), (64, 64)), np.random.default_rng(0)
    for number in range(40):
        left, top = random.integers(0, 58, 2)
        labelled(tmp_path / str(number), cv2.circle(scene.copy(), (left, top), 4, [255], -1))
    assert [len(part.records) for part in hold_out(read_dataset(tmp_path), 0.15)] == [34, 6]


@pytest.mark.parametrize("seed", range(4))
def test_every_class_with_enough_images_is_on_both_sides(seed, tmp_path):
    labels = ["common"] * 24 + [*"aaabbbccc", "single"]
    for number, label in enumerate(labels):
        labelled(tmp_path / f"{seed}-{number}", noise(number), label)
    train, val = (
        [part.classes[a["category_id"]] for a in part.objects()]
        for part in hold_out(read_dataset(tmp_path), 0.15)
    )
    assert set(train) == set(labels) and set(val) == set(labels) - {"single"} and len(val) == 5


def test_a_class_that_is_never_trained_on_is_named(tmp_path, caplog):
    for name in ("train", "val"):
        write_coco(tmp_path / name, [("a", 40, 40, [("car", np.array(TRIANGLE, float))])])
    labelled(tmp_path / "val2/b", noise(0), "bus")
    splits_of(tmp_path)
    assert "so they score 0: ['bus']" in caplog.text


def test_outputs_in_a_datasets_folder_are_not_data(shapes, tmp_path):
    for name in ("coco/train", "coco/val", "coco/predicted/dataset"):
        shutil.copytree(shapes, tmp_path / name)
    assert len(read_dataset(tmp_path / "coco").require_usable().records) == 8
    save(tmp_path / "yolo/images/a.jpg", noise(0))
    save(tmp_path / "yolo/labels/a.txt", "0 .5 .5 .2 .2")
    save(tmp_path / "yolo/run/curves.png", noise(1))
    assert stems(read_dataset(tmp_path / "yolo")) == {"a"}


def test_images_and_labels_that_are_split_apart(tmp_path):
    for split in ("train", "val", "test"):
        save(tmp_path / f"photos/{split}/a.png", noise(0))
        save(tmp_path / f"json/{split}/a.json", {"shapes": [{"label": split, "points": TRIANGLE}]})
    dataset = read_dataset(tmp_path).require_usable()
    assert folders(dataset, tmp_path / "photos") == dataset.classes == ["train", "val"]


@pytest.mark.parametrize("write", [w for w in WRITERS if "cityscapes" not in w.__name__])
def test_every_format_is_split_by_its_lists(write, tmp_path):
    write(tmp_path, random_scenes(0))
    if (tmp_path / "train").is_dir():  # Darknet's layout, in which nothing else names a split.
        (tmp_path / "train").rename(tmp_path / "obj")
        (tmp_path / "data.yaml").unlink()
    save(tmp_path / "train.txt", "scène 0\nSCE\u0300NE 1\n")
    save(tmp_path / "valid.txt", "C:\\me\\scène 2.png\r\n")
    save(tmp_path / "test.txt", "scène\u00a03.jpg")
    dataset = read_dataset(tmp_path).require_usable()
    assert [record["split"] for record in dataset.records] == ["train", "train", "val"]


def test_lists_tell_equal_names_apart_by_their_folders(tmp_path):
    labelme(tmp_path, one=2, two=2)
    save(tmp_path / "train.txt", "data/one/0.png\ndata/one/1.png")
    save(tmp_path / "test.txt", "data/two/0.png\ndata/two/1.png")
    assert folders(read_dataset(tmp_path), tmp_path) == ["one", "one"]
