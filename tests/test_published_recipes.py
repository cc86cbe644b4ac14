"""Each published recipe starts from its real weights' keys, on its dataset's real layout."""

import json

import miniatures
import numpy as np
import pytest
import torch
import torchvision
from detectron2.engine import HookBase
from helpers import NARROW, needs_contrib, pairs
from published_weights import NARROW_RESNET, narrow_resnet, write_caffe2

from panet_d2 import PANetTrainer, StagedTrainer, load_config
from panet_d2.config import shipped_configs
from panet_d2.plan.resolve import Request, resolve

PUBLISHED = [
    name
    for name in shipped_configs()
    if name.split("/")[0] in ("ADE20K", "COCO", "Cityscapes", "Mapillary")
]
SMALL = {
    "INPUT.MIN_SIZE_TRAIN": (64, 64),
    "INPUT.MIN_SIZE_TEST": 64,
    "INPUT.CROP.SIZE": [64, 64],
    "SOLVER.IMS_PER_BATCH": 2,
    "DATALOADER.NUM_WORKERS": 0,
    "MODEL.SEM_SEG_HEAD.CONVS_DIM": 16,
    **{f"MODEL.SOLO.{key}_DIM": 32 for key in ("CONV", "KERNEL", "MASK_FEATURE")},
}
# Each file that a recipe names: timm's name for its network, and who wrote its keys.
FILES = {
    "detectron2://ImageNetPretrained/MSRA/R-50.pkl": ("resnet50", "MSRA"),
    "detectron2://ImageNetPretrained/MSRA/R-101.pkl": ("resnet101", "MSRA"),
    "detectron2://ImageNetPretrained/FAIR/X-101-32x8d.pkl": ("resnext101_32x8d", "FAIR"),
    "hf://timm/resnet50.tv_in1k": ("resnet50", "timm"),
    "hf://timm/resnet101.tv_in1k": ("resnet101", "timm"),
}


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    """The folder from which detectron2 looks for ``datasets``, and a file for each name."""
    folder, random, files = tmp_path_factory.mktemp("downloads"), np.random.RandomState(0), {}
    for dataset in ("ade20k", "cityscapes", "coco", "mapillary", "voc"):
        getattr(miniatures, dataset)(folder / "datasets", random)
    for name, (network, source) in FILES.items():
        files[name] = folder / f"{network}.{'pth' if source == 'timm' else 'pkl'}"
        if source == "timm":
            torch.save(narrow_resnet(network).state_dict(), files[name])
        else:
            write_caffe2(files[name], source, narrow_resnet(network))
    return folder, files


@pytest.fixture
def files(downloads, monkeypatch):
    monkeypatch.chdir(downloads[0])
    return downloads[1]


def narrowed(name, files, output):
    cfg = load_config(name)
    own = {"MODEL.WEIGHTS": files[cfg.MODEL.WEIGHTS], "OUTPUT_DIR": output}
    own["MODEL.RESNETS.WIDTH_PER_GROUP"] = 1 if cfg.MODEL.RESNETS.NUM_GROUPS > 1 else 8
    return NARROW | NARROW_RESNET | SMALL | own


class Stepped(Exception):
    pass


class StopAfterAStep(HookBase):
    def after_step(self):
        raise Stepped


def assert_takes_a_step(trainer):
    trainer.register_hooks([StopAfterAStep()])
    with pytest.raises(Stepped):
        trainer.train()
    assert 0 < trainer.storage.latest()["total_loss"][0] < float("inf")


@pytest.mark.parametrize("name", [name for name in PUBLISHED if name.startswith("COCO")])
def test_coco_recipes_take_a_step(name, files, tmp_path):
    settings = narrowed(name, files, str(tmp_path))
    trainer = PANetTrainer(resolve(Request(name, settings)))
    assert len(trainer.card.classes) == 80
    if any(trainer.cfg.MODEL.RESNETS.DEFORM_ON_PER_STAGE) and not torch.cuda.is_available():
        trainer.resume_or_load(resume=False)
        pytest.skip("The weights load, but detectron2 trains deformable convs on CUDA alone")
    assert_takes_a_step(trainer)


@pytest.mark.parametrize("name", [name for name in PUBLISHED if not name.startswith("COCO")])
def test_other_recipes_take_a_step_and_score_it(name, files, panet, tmp_path):
    settings = narrowed(name, files, tmp_path) | {"SOLVER.MAX_ITER": 1}
    done = panet("train", "--config", name, "--output", tmp_path, *pairs(settings))
    assert done.status == 0, done.err
    scores = list(json.loads((tmp_path / "results.json").read_text()).values())[-1]
    # Cityscapes' own metrics have iIoU, and have no AP75.
    assert ("iIoU" in scores or ("AP75" not in scores and "AP" in scores)) == ("Cityscapes" in name)


@pytest.mark.parametrize("name", ["panet_R_50_1x", "panet_cascade_R_50_1x"])
def test_lazy_recipes_take_a_step(name, files, tmp_path):
    network, source = FILES[load_config(f"lazy/{name}").MODEL.WEIGHTS]
    resnet = narrow_resnet(network, channels=(64, 128, 256, 512))  # These have no key for a width.
    settings = {
        "MODEL.WEIGHTS": str(write_caffe2(tmp_path / "R.pkl", source, resnet)),
        "OUTPUT_DIR": str(tmp_path / "run"),
        "model.proposal_generator.post_nms_topk": "[8,8]",
        "model.roi_heads.batch_size_per_image": 4,
        "dataloader.train.total_batch_size": 1,
        "dataloader.train.num_workers": 0,
        "dataloader.train.mapper.augmentations.0.short_edge_length": 64,
    }
    assert_takes_a_step(PANetTrainer(resolve(Request(f"lazy/{name}", settings))))


@needs_contrib
@pytest.mark.parametrize("network", ["alexnet", "vgg16"])
def test_voc_recipes_take_a_step(network, files, tmp_path, monkeypatch):
    """AlexNet's file is torchvision's, and VGG's is timm's, whose fc layers are convolutions."""
    import timm

    build, linear = torchvision.models.get_model, torch.nn.Linear
    with torch.device("meta"):
        real = build(network) if network == "alexnet" else timm.create_model("vgg16")
    shapes = {k: [8 if n == 4096 else n for n in v.shape] for k, v in real.state_dict().items()}
    state = {key: 0.01 * torch.randn(shape) for key, shape in shapes.items()}
    torch.save(state, tmp_path / "weights.pth")

    def with_narrow_fc_layers(name):
        with torch.device("meta"):
            model = build(name)
        for index, layer in enumerate(model.classifier):
            if isinstance(layer, linear):
                widths = (8 if n == 4096 else n for n in (layer.in_features, layer.out_features))
                model.classifier[index] = linear(*widths)
        return model.to_empty(device="cpu")

    monkeypatch.setattr(torchvision.models, "get_model", with_narrow_fc_layers)
    settings = {
        "MODEL.WEIGHTS": str(tmp_path / "weights.pth"),
        "OUTPUT_DIR": str(tmp_path / "run"),
        "MODEL.CLASSIC_RCNN.WINDOWS_PER_BATCH": 4,
        "MODEL.CLASSIC_RCNN.WARP.SIZE": 67,
        "SOLVER.IMS_PER_BATCH": 2,
        "DATALOADER.NUM_WORKERS": 0,
    }
    assert_takes_a_step(StagedTrainer(resolve(Request(f"VOC/rcnn_{network}", settings))))
