import miniatures
import numpy as np
import pytest

from panet_d2 import read_dataset


@pytest.mark.parametrize("version", ["v1.2", ""])
@pytest.mark.parametrize(("folder", "images"), [("", 4), ("validation", 2)])
def test_objects_are_the_labels_that_have_instances(version, folder, images, tmp_path):
    miniatures.mapillary(tmp_path, np.random.RandomState(0), version)
    dataset = read_dataset(tmp_path / "mapillary_vistas" / folder).require_usable()
    assert dataset.classes == ["animal--bird", "object--vehicle--car"]
    assert (len(dataset.records), len(dataset.part("val").records)) == (images, 2)
    assert [(a["category_id"], a["bbox"]) for a in dataset.records[0]["annotations"]] == [
        (0, [10, 5, 40, 30]),
        (1, [45, 5, 90, 30]),
        (1, [20, 35, 60, 60]),
    ]


def test_a_later_version_is_read_only_where_it_is_named(tmp_path):
    for version in ("v2.0", "v1.2"):
        miniatures.mapillary(tmp_path, np.random.RandomState(0), version)
    root = tmp_path / "mapillary_vistas"
    config = root / "config_v2.0.json"
    config.write_text(config.read_text().replace("bird", "owl"))
    dataset = read_dataset(root / "training").require_usable()
    assert dataset.classes[0] == "animal--bird" and len(dataset.records) == 2
    assert any("later version" in str(finding) for finding in dataset.findings)
    assert read_dataset(root / "training/v2.0").require_usable().classes[0] == "animal--owl"
