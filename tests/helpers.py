"""Small models and data that the tests share."""

import json
import os
import re
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import yaml
from detectron2.structures import BitMasks, Boxes, Instances, Keypoints
from detectron2.utils.events import EventStorage

from panet_d2 import load_config
from panet_d2.config import find_config
from panet_d2.plan.resolve import Request, apply_recipe, set_length

ROOT = Path(__file__).parents[1]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ENVIRONMENT = {**os.environ, "PYTHONPATH": f"{ROOT}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"}
PANET = [sys.executable, "-m", "panet_cli"]

needs_contrib = pytest.mark.skipif(not hasattr(cv2, "ximgproc"), reason="needs OpenCV contrib")

NARROW = {
    "MODEL.WEIGHTS": "",
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 16,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 32,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 8,
    "MODEL.FPN.OUT_CHANNELS": 32,
    "MODEL.ROI_BOX_HEAD.CONV_DIM": 32,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 64,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 32,
    "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": (32, 32),
    "MODEL.PANET.MASK_FC.CONV_DIMS": (32,),
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 32,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 50,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 30,
}
TINY = {
    **NARROW,
    "MODEL.RESNETS.DEPTH": 50,
    "MODEL.RESNETS.NORM": "BN",
    "MODEL.BACKBONE.FREEZE_AT": 0,
    "MODEL.ROI_BOX_HEAD.NUM_CONV": 1,
    "MODEL.ROI_MASK_HEAD.NUM_CONV": 3,
    "MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION": 7,
    "MODEL.ROI_HEADS.NUM_CLASSES": 3,
    "INPUT.MIN_SIZE_TRAIN": (96, 96),
    "INPUT.MIN_SIZE_TEST": 96,
    "SOLVER.BASE_LR": 0.003,
    "SOLVER.WARMUP_ITERS": 2,
    "SOLVER.MAX_ITER": 4,
}


def pairs(settings):
    return [str(item) for pair in settings.items() for item in pair]


def tiny_config(settings=None, name="quick/panet"):
    return load_config(name, pairs(TINY | (settings or {})))


def child_config(settings, base="quick/panet"):
    """The text of a user's YAML file that builds on a shipped config."""
    return yaml.safe_dump({"_BASE_": str(find_config(base)), **settings})


def recipe_for(settings, **options):
    """The automatic recipe's config. No weights are fetched for it."""
    request = Request(None, settings, hold_out=False, **options)
    cfg, splits, recipe = apply_recipe(request)
    set_length(cfg, request, splits, recipe)
    return cfg


SMALL_SOLO = TINY | {"MODEL.SOLO.NUM_CLASSES": 3, "MODEL.SOLO.NUM_CONVS": 3}
SMALL_SOLO |= {f"MODEL.SOLO.{key}_DIM": 32 for key in ("CONV", "KERNEL", "MASK_FEATURE")}
SMALL_STLNET = TINY | {"MODEL.SEM_SEG_HEAD.CONVS_DIM": 16, "MODEL.SEM_SEG_HEAD.NUM_CLASSES": 4}
SMALL_STLNET |= {"INPUT.CROP.SIZE": [96, 96], "SOLVER.IMS_PER_BATCH": 2}
SMALL_VIT = {key: value for key, value in TINY.items() if not re.search("RESNETS|FREEZE_AT", key)}
SMALL_VIT |= {"MODEL.TIMM.NAME": "vit_small_patch14_reg4_dinov2", "MODEL.TIMM.PYRAMID_DIM": 128}
SMALL_VIT |= {"MODEL.TIMM.ARGUMENTS": [["depth", 4], ["embed_dim", 32], ["num_heads", 2]]}


def solo_config(name, settings=None):
    return load_config(f"quick/{name}", pairs(SMALL_SOLO | (settings or {})))


def batch(objects=(2, 1), size=(64, 96), seed=0):
    """Random images with the given numbers of rectangular objects."""
    random, items = torch.Generator().manual_seed(seed), []
    for count in objects:
        boxes = torch.tensor([[8.0, 6, 40, 38], [44, 20, 90, 60]])[:count]
        masks = torch.zeros(count, *size, dtype=torch.bool)
        for mask, (x0, y0, x1, y1) in zip(masks, boxes.int().tolist(), strict=True):
            mask[y0 + 3 : y1, x0:x1] = True
        targets = Instances(size, gt_boxes=Boxes(boxes), gt_masks=BitMasks(masks))
        targets.gt_classes = torch.arange(count)
        items.append({"image": torch.rand(3, *size, generator=random) * 255, "instances": targets})
    return items


def take_step(model, inputs, seed=0):
    """Forward and backward; returns the losses."""
    torch.manual_seed(seed)
    model.train().zero_grad()
    with EventStorage():
        losses = model(inputs)
    sum(losses.values()).backward()
    return {name: loss.item() for name, loss in losses.items()}


def assert_trains(model, inputs):
    assert np.isfinite(list(take_step(model, inputs).values())).all()
    for name, parameter in model.named_parameters():
        assert not parameter.requires_grad or parameter.grad.isfinite().all(), name


def reference_weights(name):
    """The weights behind ``reference/NAME.npz``, under the authors' keys."""
    state = {}
    for key, shape in json.loads((ROOT / f"tests/reference/{name}.keys.json").read_text()).items():
        z = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
        z = z / np.sqrt(np.prod(shape[1:])) if len(shape) > 1 else key.endswith("weight") + 0.1 * z
        state[key] = torch.from_numpy(z).float()
    return state


def edit_coco(folder, change, target=None):
    """Write a changed copy of a folder's annotations, and return its path."""
    content = json.loads((folder / "annotations.json").read_text())
    change(content)
    target = target or folder / "annotations.json"
    target.write_text(json.dumps(content))
    return target


def full_batch():
    """With the targets of every kind of model."""
    items = batch()
    for item in items:
        boxes, size = item["instances"].gt_boxes, item["instances"].image_size
        centres = torch.cat([boxes.get_centers(), torch.full((len(boxes), 1), 2)], 1)
        item["instances"].gt_keypoints = Keypoints(centres[:, None].repeat(1, 17, 1))
        item["instances"].gt_classes *= 0
        item["sem_seg"] = torch.zeros(size, dtype=torch.long)
        item["proposals"] = Instances(
            size, proposal_boxes=Boxes(boxes.tensor + 1), objectness_logits=centres[:, 2]
        )
    return items


def doc_example(page, marker):
    """The one Python block of a docs page that holds ``marker``."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (block,) = (block for block in blocks if marker in block)
    return block
