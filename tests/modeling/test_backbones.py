"""timm's ViTs and convolutional networks as backbones."""

import json

import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import SMALL_VIT, assert_trains, batch, full_batch, pairs, take_step
from safetensors.torch import save_file

from panet_d2 import load_config, upgrade_config
from panet_d2.inference.build import build_model
from panet_d2.modeling.backbone.timm import TimmBackbone, create_network
from panet_d2.modeling.backbone.vit import Standardize, ViTBackbone
from panet_d2.modeling.upgrade import without_panet
from panet_d2.training.optimizer import build_optimizer
from panet_d2.weights.checkpoint import read_checkpoint
from panet_d2.weights.load import load_for_training

SHRUNK = {"depth": 4, "embed_dim": 32, "num_heads": 2}


def vit_config(settings=None, name="auto/panet"):
    return load_config(name, pairs(SMALL_VIT | (settings or {})))


@pytest.mark.parametrize(
    "name",
    ["vit_small_patch14_dinov2", "vit_small_patch14_reg4_dinov2", "vit_base_patch16_clip_224"],
)
@pytest.mark.parametrize("size", [(64, 96), (320, 32)])
def test_tokens_are_timms_own(name, size):
    theirs = timm.create_model(name, dynamic_img_size=True, num_classes=0, **SHRUNK).eval()
    ours = ViTBackbone(create_network(name, **SHRUNK)).eval()
    ours.model.load_state_dict(theirs.state_dict())
    x, patch = torch.randn(2, 3, *size), theirs.patch_embed.patch_size[0]
    scaled = F.interpolate(x, [side // 16 * patch for side in size], mode="bilinear")
    expected = theirs.forward_intermediates(scaled, [1, 2, 3], norm=True, intermediates_only=True)
    torch.testing.assert_close(ours.tokens(x), torch.cat(expected, 1), atol=1e-4, rtol=0)
    for level, shape in ours.output_shape().items():
        assert ours(x)[level].shape == (2, shape.channels, *(s // shape.stride for s in size))


@pytest.mark.parametrize("family", ["panet", "solov2", "stlnet"])
@pytest.mark.parametrize("network", ["test_vit", "test_convnext"])
def test_every_family_starts_from_the_hubs_weights(family, network, tmp_path, monkeypatch):
    pretrained = timm.create_model(network)
    save_file(pretrained.state_dict(), tmp_path / "model.safetensors")
    card = {"architecture": network, "num_classes": 1000}
    (tmp_path / "config.json").write_text(json.dumps(card))
    monkeypatch.setattr("panet_d2.weights.timm.hub_file", lambda _, file: tmp_path / file)
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda *_: tmp_path)
    settings = {"MODEL.TIMM.NAME": network, "MODEL.TIMM.ARGUMENTS": []}
    model = build_model(vit_config(settings, f"auto/{family}"))
    load_for_training(model, read_checkpoint(f"hf://timm/{network}.made_up"))
    ours = getattr(model.backbone, "bottom_up", model.backbone).model
    assert torch.equal(*(next(own.parameters()).cpu() for own in (ours, pretrained)))


@pytest.mark.parametrize("family", ["panet", "solo", "decoupled_solo", "solov2", "stlnet"])
@pytest.mark.parametrize("network", ["vit", "convnext"])
def test_every_family_trains_and_predicts_at_any_size(family, network):
    convnext = {"MODEL.TIMM.NAME": "test_convnext", "MODEL.TIMM.ARGUMENTS": []}
    convnext["MODEL.STLNET.CONTEXT_FEATURE"] = "res5"
    settings = {"MODEL.TIMM.FREEZE_AT": 2, "MODEL.TIMM.DROP_PATH": 0.1}
    model = build_model(
        vit_config(settings | (convnext if network == "convnext" else {}), f"auto/{family}")
    )
    assert_trains(model, full_batch())
    with torch.no_grad():
        (output,) = model.eval()([{"image": torch.rand(3, 37, 101) * 255}])
    size = output["sem_seg"].shape[1:] if family == "stlnet" else output["instances"].image_size
    assert size == (37, 101)


def test_the_baseline_upgrades_back_to_the_same_panet():
    cfg = vit_config({"MODEL.ROI_KEYPOINT_HEAD.POOLER_SAMPLING_RATIO": 2})
    baseline = without_panet(cfg)
    assert baseline.MODEL.ROI_HEADS.NAME == "RefiningROIHeads" and upgrade_config(baseline) == cfg
    assert_trains(build_model(baseline), batch((0, 2)))


def learning(module):
    return {name for name, parameter in module.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize(
    ("name", "freeze_at", "first"),
    [
        ("test_convnext", 0, "stem_0"),
        ("test_convnext", 1, "stages_0"),
        ("test_convnext", 3, "stages_2"),
        ("test_resnet", 2, "layer2"),
    ],
)
def test_a_convolutional_network_freezes_by_stage(name, freeze_at, first):
    model = TimmBackbone(name=name, freeze_at=freeze_at).model
    names = [key for key, _ in model.named_parameters()]
    start = next(place for place, key in enumerate(names) if key.startswith(first))
    assert learning(model) == set(names[start:])


def test_a_vit_freezes_by_quarters_and_drops_no_frozen_path():
    network = create_network("vit_small_patch14_dinov2", drop_path_rate=0.5, **SHRUNK)
    ViTBackbone(network, freeze_at=3).train()
    assert {".".join(name.split(".")[:2]) for name in learning(network)} == {
        *("blocks.2", "blocks.3", "norm.weight", "norm.bias")
    }
    assert [block.training for block in network.blocks] == [False, False, True, True]


def test_each_layer_learns_more_slowly_than_the_one_above():
    settings = {"MODEL.TIMM.FREEZE_AT": 0, "MODEL.WEIGHTS": "some.pth", "SOLVER.BASE_LR": 1.0}
    cfg = vit_config(settings | {"SOLVER.BACKBONE_LR_FACTOR": 0.1, "SOLVER.LAYER_LR_DECAY": 0.5})
    model = build_model(cfg)
    rates = {p: g["lr"] for g in build_optimizer(cfg, model).param_groups for p in g["params"]}
    backbone = model.backbone.bottom_up
    layers = [backbone.model.patch_embed.proj, *(block.attn.qkv for block in backbone.model.blocks)]
    assert [rates[layer.weight] for layer in layers] == [0.1 / 2**n for n in (4, 3, 2, 1, 0)]
    assert rates[backbone.pyramid.join.weight] == 1


def test_a_frozen_vit_runs_once_for_a_batch_and_the_cache_changes_nothing():
    losses = []
    for gib, expected_runs in ((1.0, 2), (1e-9, 3)):
        torch.manual_seed(0)
        model, runs = (
            build_model(vit_config({"MODEL.TIMM.CACHE_GIB": gib, "MODEL.DEVICE": "cpu"})),
            [],
        )
        model.backbone.bottom_up.model.blocks[0].register_forward_hook(
            lambda *_, r=runs: r.append(1)
        )
        losses.append([take_step(model, batch(seed=seed)) for seed in (0, 1, 0)])
        assert len(runs) == expected_runs
    assert losses[0] == losses[1]
    model.backbone.bottom_up.cache_bytes = 2**30
    take_step(model, batch())
    model.load_state_dict(model.state_dict())
    take_step(model, batch())
    assert len(runs) == 5  # New weights give other tokens.


def test_channels_are_standardised_by_training_batches_alone():
    layer, scales = Standardize(3), torch.tensor([0.1, 1, 100])[:, None, None]
    for _ in range(100):
        layer((torch.randn(2, 3, 8, 8) + 5) * scales)
    layer(torch.zeros(2, 3, 8, 8) + 1e6)
    x = torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(layer.eval()((x + 5) * scales), x, atol=0.1, rtol=0)
