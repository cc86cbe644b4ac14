import importlib
import tomllib
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from helpers import ROOT

import panet_d2
from panet_d2.modeling.rcnn.proposals import selective_search


def test_installing_leaves_the_users_opencv_alone():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "opencv" not in str([project["dependencies"], project["optional-dependencies"]])


@pytest.mark.parametrize(
    "left", [None, SimpleNamespace(), SimpleNamespace(segmentation=SimpleNamespace())]
)
def test_opencv_without_contrib_or_with_its_remains_says_what_to_install(left, monkeypatch):
    monkeypatch.setattr(cv2, "ximgproc", left, raising=False)
    with pytest.raises(ImportError, match="opencv-contrib-python-headless"):
        selective_search(np.zeros((41, 43, 3), np.uint8))


def test_a_pytorch_that_is_too_new_for_detectron2_is_named(monkeypatch):
    monkeypatch.delattr(torch.jit, "script")
    with pytest.raises(ImportError, match=r"torch<2\.16"):
        importlib.reload(panet_d2)
