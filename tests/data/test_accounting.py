"""Every file and object that a reader is given is used, or counted in a finding."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import edit_coco
from scenes import WRITERS, finding, noise, random_scenes, save, write_coco

from panet_d2 import read_dataset

LABEL_FOLDERS = {"masks", "SegmentationObject", "gtFine"}


def files_in(root):
    return sorted(path for path in root.rglob("*") if path.is_file())


def image_of(root, stem):
    (image,) = (
        path
        for path in files_in(root)
        if path.name.startswith(stem)
        and path.suffix.lower() in (".png", ".jpg")
        and not LABEL_FOLDERS.intersection(path.parts)
    )
    return image


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("write", WRITERS)
def test_what_is_not_used_is_counted(write, seed, tmp_path):
    """Images go missing or are damaged, and files that belong to nothing turn up."""
    random, scenes = np.random.default_rng(seed), random_scenes(seed)
    write(tmp_path, scenes)
    bad = [scenes[index] for index in random.permutation(3)[: random.integers(3)]]
    for stem, *_ in bad:
        image = image_of(tmp_path, stem)
        image.unlink() if random.random() < 0.5 else image.write_bytes(b"not an image")
    for number in range(random.integers(4)):
        folder = random.choice([path.parent for path in files_in(tmp_path)])
        name, content = [("txt", "notes"), ("json", {"a": 1}), ("xml", "<a/>")][number]
        save(folder / f"stray {number}.{name}", content)

    dataset = read_dataset(tmp_path, skip_bad_images=True).require_usable()
    good = [scene for scene in scenes if scene not in bad] if bad else scenes
    assert [Path(r["file_name"]).name[:7] for r in dataset.records] == [s[0] for s in good]
    assert len(dataset.objects()) == sum(len(scene[3]) for scene in good)
    files = files_in(tmp_path)
    used = [p for p in files if p.name.startswith((*(s[0] for s in good), "all.", "data."))]
    assert sum(f.files_left_out for f in dataset.findings) == len(files) - len(used)
    # The objects of a label map are only known once it is decoded, so the map is counted instead.
    if not LABEL_FOLDERS.intersection(part for path in files for part in path.parts):
        lost = sum(len(scene[3]) for scene in bad)
        assert sum(f.objects_left_out for f in dataset.findings) == lost


@pytest.mark.parametrize("write", WRITERS)
def test_a_missing_image_is_a_fault_in_every_format(write, tmp_path, panet):
    source = write(tmp_path / "set", random_scenes(0))
    image_of(tmp_path, "scène 2").unlink()
    with pytest.raises(ValueError, match=r"(?s)are missing: .*scène 2.*--skip-bad-images"):
        read_dataset(source).require_usable()
    assert panet("check", source, "--sheet", tmp_path / "sheet.png").status == 2
    assert (tmp_path / "sheet.png").is_file()
    done = panet("check", source, "--skip-bad-images")
    assert done.status == 0 and "\n3 images" in done.out and "scène 2" in done.out


def test_images_that_a_coco_file_does_not_list_are_counted(data):
    save(data / "new.png", noise(0))
    for source in (data, data / "annotations.json"):
        left_out = finding(read_dataset(source), "no labels belong to")
        assert (left_out.files_left_out, left_out.examples) == (1, [str(data / "new.png")])


@pytest.mark.parametrize("seed", range(5))
def test_objects_that_cannot_be_used_are_counted(data, seed):
    flaws = [
        {"segmentation": [[1, 1, 9, 9]]},
        {"segmentation": [[-9, -9, -5, -9, -5, -5]]},
        {"segmentation": [[1, 1, 9, 9, float("nan"), 3]]},
        {"image_id": 99},
        {"category_id": []},
        {},
    ]
    random, given = np.random.default_rng(seed), len(read_dataset(data).objects())
    edit_coco(data, lambda c: [a.update(random.choice(flaws)) for a in c["annotations"]])
    dataset = read_dataset(data)
    assert len(dataset.objects()) + sum(f.objects_left_out for f in dataset.findings) == given


def test_words_do_not_decide_the_format(data, tmp_path):
    edit_coco(data, lambda c: c["categories"][0].update(name="shapes"))
    save(data / "notes.json", {"categories": [], "about": {"images": [], "shapes": []}})
    save(data / "scan.xml", "<metadata/>")
    for source in (data, shutil.copy(data / "annotations.json", data / "export.txt")):
        assert read_dataset(source).require_usable().classes[0] == "shapes"


def test_a_coco_file_deeper_in_the_folder_is_found(tmp_path):
    write_coco(tmp_path, random_scenes(0))
    assert len(read_dataset(tmp_path).require_usable().records) == 4


def test_yolo_labels_whose_whole_folder_of_images_is_missing(tmp_path):
    save(tmp_path / "labels/b/1.txt", "0 .5 .5 .2 .2")
    with pytest.raises(ValueError, match=r"image for .*1\.txt is missing"):
        read_dataset(tmp_path)
    for name in "ac":
        save(tmp_path / f"labels/{name}/1.txt", "0 .5 .5 .2 .2")
        save(tmp_path / f"images/{name}/1.jpg", noise(0))
    missing = finding(read_dataset(tmp_path), "are missing")
    assert (missing.severity, missing.objects_left_out) == ("fault", 1)
