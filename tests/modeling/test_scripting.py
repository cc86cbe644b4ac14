"""PANet under detectron2's ``tools/deploy/export_model.py --export-method scripting``."""

import importlib
import io
import sys
import types
from pathlib import Path

import detectron2
import pytest
import torch
from detectron2.modeling import build_model
from detectron2.structures import Boxes
from helpers import batch, tiny_config
from torch import Tensor

from panet_d2 import upgrade_model
from panet_d2.layers.ramp import ramps_in
from panet_d2.modeling.upgrade import without_panet

FIELDS = dict.fromkeys(("proposal_boxes", "pred_boxes"), Boxes) | dict.fromkeys(
    ("objectness_logits", "scores", "pred_classes", "pred_masks"), Tensor
)
FIELDS |= dict.fromkeys(("pred_keypoints", "pred_keypoint_heatmaps"), Tensor)
R18 = {"DEPTH": 18, "RES2_OUT_CHANNELS": 64, "STEM_OUT_CHANNELS": 64}
UNUSUAL = {
    "PANET.BOTTOM_UP.GATE": 0.3,
    "PANET.POOLING.GATE": 0.2,
    "PANET.POOLING.SHARED": True,
    "PANET.POOLING.FUSION": "sum",
    "PANET.POOLING.INCLUSIVE_BOXES": True,
    "PANET.MASK_FC.MERGE": "max",
    "PANET.BOX_HEAD.FC_NORM": "GN",
    "ROI_BOX_HEAD.NAME": "PANetBoxHead",
    "ROI_BOX_HEAD.NUM_CONV": 0,
}
KEYPOINTS = {"MASK_ON": False, "KEYPOINT_ON": True, "PANET.POOLING.FUSE_AFTER_FIRST_LAYER": False}


@pytest.fixture
def scripting_with_instances(monkeypatch):
    """v0.6's ``detectron2.export`` imports caffe2, which is gone; its scripting module does not."""
    package = types.ModuleType("detectron2.export")
    package.__path__ = [str(Path(detectron2.__file__).parent / "export")]
    monkeypatch.setitem(sys.modules, package.__name__, package)
    return importlib.import_module("detectron2.export.torchscript").scripting_with_instances


class Adapter(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs: tuple[dict[str, Tensor]]) -> list[dict[str, Tensor]]:
        return [found.get_fields() for found in self.model.inference(inputs, do_postprocess=False)]


@pytest.mark.parametrize("settings", [{}, UNUSUAL, KEYPOINTS, "upgraded"])
def test_a_scripted_panet_finds_the_same(settings, scripting_with_instances):
    changes = {} if settings == "upgraded" else settings
    changes = changes | {f"RESNETS.{key}": value for key, value in R18.items()}
    cfg = tiny_config({f"MODEL.{key}": value for key, value in changes.items()})
    upgraded = settings == "upgraded"
    model = upgrade_model(build_model(without_panet(cfg))) if upgraded else build_model(cfg)
    for ramp in ramps_in(model) if upgraded or settings is UNUSUAL else ():
        ramp.load_state_dict({"progress": torch.tensor([3, 4])})
    adapter, inputs = Adapter(model).eval(), ({"image": batch()[0]["image"]},)
    with torch.no_grad():
        (expected,) = adapter(inputs)
        file = io.BytesIO()
        torch.jit.save(scripting_with_instances(adapter, FIELDS), file)
        file.seek(0)
        (actual,) = torch.jit.load(file)(inputs)
    expected["pred_boxes"] = expected["pred_boxes"].tensor
    assert len(expected["scores"]) > 5
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-4)


def test_the_heads_scriptable_forms_have_no_new_children():
    """torch knows the modules that it has replaced by their addresses, even once they are freed.

    A new child at such an address would be swapped for another module's scriptable form.
    """
    model = build_model(tiny_config({f"MODEL.{key}": value for key, value in UNUSUAL.items()}))
    own = set(model.roi_heads.modules())
    forms = [m.__prepare_scriptable__() for m in own if hasattr(m, "__prepare_scriptable__")]
    assert len(forms) > 5 and all(set(form.children()) <= own for form in forms)
