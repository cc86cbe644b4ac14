"""The manual's examples run, and it names what the product has."""

import re

import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from helpers import ROOT, doc_example, pairs, tiny_config

import panet_cli
import panet_d2
from panet_d2 import PAFPN, Predictor
from panet_d2.config import dump_config, find_config
from panet_d2.config.keys import DEFAULTS
from panet_d2.modeling.upgrade import without_panet

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def project(data, tmp_path, monkeypatch):
    """A folder with the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    cfg = tiny_config({"OUTPUT_DIR": "output", "SOLVER.OPTIMIZER": "SGD"})
    (tmp_path / "panet.yaml").write_text(dump_config(cfg))
    (tmp_path / "mask_rcnn.yaml").write_text(dump_config(without_panet(cfg)))
    (tmp_path / "photo.jpg").write_bytes((data / "0001.jpg").read_bytes())
    yield tmp_path
    for catalog in (DatasetCatalog, MetadataCatalog):
        catalog.pop("mine", None)


def test_a_script_of_stock_tools(project):
    names = {}
    exec(doc_example("pipelines.md", "PANetTrainer("), names)
    assert "segm" in names["results"] and (project / "drawn.jpg").is_file()
    assert hasattr(names["predictor"].model.backbone, "pan_path")


def test_the_python_reference(project):
    exec(doc_example("python.md", "panet_d2.train("), {})
    assert (project / "model.pt").is_file() and (project / "out/predictions.json").is_file()
    text = (ROOT / "docs/python.md").read_text()
    assert [name for name in panet_d2.__all__ if f"`{name}" not in text] == ["__version__"]


def test_upgrading_a_config_a_lazy_config_and_a_model(project):
    names = {}
    exec(doc_example("pipelines.md", "upgrade_model"), names)
    assert names["cfg"].MODEL.ROI_HEADS.NAME == "PANetROIHeads"
    assert names["lazy"].model.backbone._target_ is PAFPN
    assert hasattr(names["model"].backbone, "pan_path")


def test_a_warm_start_under_the_stock_trainer(project, panet):
    panet("train", "--data", "data", "--config", "mask_rcnn.yaml", "--output", "mask_rcnn")
    names = {}
    exec(doc_example("warm_start.md", "DefaultTrainer"), names)
    source = torch.load("mask_rcnn/model_final.pth")["model"]["roi_heads.box_head.conv1.weight"]
    for copy in names["trainer"].model.roi_heads.box_head.conv1:
        assert torch.allclose(copy.weight.cpu(), source, atol=1e-3)


def test_the_warm_start_commands(project, panet):
    panet("train", "--data", "data", "--config", "mask_rcnn.yaml", "--output", "mask_rcnn")
    (command,) = re.findall(
        r"^panet (train .*)", (ROOT / "docs/warm_start.md").read_text(), re.MULTILINE
    )
    done = panet(*command.split(), *pairs({"SOLVER.MAX_ITER": 12}))
    assert done.status == 0 and "Step 0" in done.err, done.err
    assert Predictor("run").cfg.MODEL.ROI_MASK_HEAD.NAME == "PANetMaskHead"


def test_the_predictor_example(project, trained, capsys):
    (project / "run").symlink_to(trained)
    exec(doc_example("predict.md", "Predictor("), {})
    assert re.match("disc|square|triangle", capsys.readouterr().out)


def test_the_texture_branch_example():
    names = {}
    exec(doc_example("models.md", "TextureBranch"), names)
    assert names["features"].shape == (2, 768, 40, 60)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_configs_and_links_exist(page):
    text = page.read_text()
    for command in re.findall(r"^panet (.*?)(?: +#.*)?$", text.replace("\\\n", ""), re.MULTILINE):
        panet_cli._parser().parse_args(panet_cli._split_settings(command.split())[0])
    for name in re.findall(
        r"(?<![\w/])(?:configs/)?((?:quick|COCO|custom|VOC|ADE20K|lazy)/\w+)(?![\w/{*])", text
    ):
        find_config(name)
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link


def test_every_config_key_is_described():
    sections = (ROOT / "docs/config.md").read_text().split("\n## ")[1:]
    described = {
        re.sub(r"^[A-Z][a-z].*", "", section.split("\n")[0]) + key
        for section in (s.replace("\n", ".\n", 1) for s in sections)
        for row in re.findall(r"^\| (.*?) \|", section, re.MULTILINE)
        for key in re.findall("`(.*?)`", row)
    }
    assert described == set(DEFAULTS)
