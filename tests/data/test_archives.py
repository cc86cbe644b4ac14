"""A zip is read as if it were unpacked, and can write nowhere but in the cache."""

import shutil
import stat
import zipfile
from pathlib import Path

import pytest
from helpers import pairs
from scenes import WRITERS, random_scenes

from panet_d2 import read_dataset
from panet_d2.data import archives
from panet_d2.data.identity import labels_digest
from panet_d2.files import cache_folder


def zipped(folder, inner="."):
    return Path(shutil.make_archive(f"{folder}-export", "zip", folder, inner))


def zip_of(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize("write", WRITERS)
def test_a_zip_of_any_format(write, tmp_path):
    write(tmp_path / "all/set", random_scenes(0))
    plain = read_dataset(tmp_path / "all/set")
    for path in (zipped(tmp_path / "all/set"), zipped(tmp_path / "all", "set")):
        dataset = read_dataset(path).require_usable()
        assert dataset.source == str(path) and dataset.classes == plain.classes
        digests = [[labels_digest(d, record) for record in d.records] for d in (plain, dataset)]
        assert digests[0] == digests[1]
        assert not any("archives" in str(finding) for finding in dataset.findings)


def test_a_changed_zip_and_a_thinned_cache_are_unpacked_again(data):
    first = read_dataset(zipped(data))
    Path(first.records[0]["file_name"]).unlink()
    assert read_dataset(zipped(data)).require_usable().records == first.records
    (data / "0001.jpg").unlink()
    with pytest.raises(ValueError, match=r"missing: \S*export\.zip/0001\.jpg"):
        read_dataset(zipped(data)).require_usable()


def test_a_run_from_a_zip_goes_on_after_the_cache_is_emptied(data, panet, config_file, tmp_path):
    command = [
        "train",
        "--data",
        zipped(data),
        "--config",
        config_file,
        "--output",
        tmp_path / "run",
    ]
    assert panet(*command, *pairs({"SOLVER.MAX_ITER": 2})).status == 0
    for words in ([*command, "--resume", "SOLVER.MAX_ITER", 3], ["eval", tmp_path / "run"]):
        shutil.rmtree(cache_folder("archives"))
        done = panet(*words)
        assert done.status == 0, done.err


@pytest.mark.parametrize(
    "name", ["../out.txt", "a/../../out.txt", "..\\out.txt", "C:/out.txt", "/"]
)
def test_names_that_leave_the_folder_are_refused(name, tmp_path):
    name = str(tmp_path / "out.txt") if name == "/" else name
    with pytest.raises(ValueError, match="would lie outside"):
        read_dataset(zip_of(tmp_path / "a.zip", {name: "x"}))
    assert not [*tmp_path.rglob("out.txt"), *cache_folder("archives").rglob("out.txt")]


def test_links_bombs_and_damage_are_refused(tmp_path, monkeypatch, data):
    link = zipfile.ZipInfo("images")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    with pytest.raises(ValueError, match="holds a link"):
        read_dataset(zip_of(tmp_path / "link.zip", {link: str(tmp_path)}))
    monkeypatch.setattr(archives, "_ALWAYS_ALLOWED", 2**20)
    with pytest.raises(ValueError, match="out of all proportion"):
        read_dataset(zip_of(tmp_path / "bomb.zip", {"a.png": bytes(2**22)}))
    content = zipped(data).read_bytes()
    for damaged in (content[:2000], content[:999] + bytes(50) + content[1049:]):
        (tmp_path / "bad.zip").write_bytes(damaged)
        with pytest.raises(ValueError, match=r"bad\.zip is damaged"):
            read_dataset(tmp_path / "bad.zip")


def test_a_zip_without_its_images_says_so(data, tmp_path):
    path = zip_of(tmp_path / "a.zip", {"annotations.json": (data / "annotations.json").read_text()})
    with pytest.raises(ValueError, match="holds labels but no images"):
        read_dataset(path)
