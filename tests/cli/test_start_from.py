"""Starting from other models' weights, importing them, LazyConfig and test-time augmentation."""

import functools
import json
import pickle
import re

import numpy as np
import pytest
import torch
import torchvision
from detectron2 import model_zoo
from detectron2.modeling import build_model
from detectron2.structures import Boxes
from helpers import NARROW, ROOT, TINY, batch, edit_coco, pairs, reference_weights
from modeling.test_reference import check_against

from panet_d2 import PANetTrainer, Predictor, load_config
from panet_d2.inference.tta import PANetWithTTA
from panet_d2.weights.checkpoint import read_checkpoint


@pytest.fixture(scope="module")
def source(shapes, tmp_path_factory):
    """A trained Mask R-CNN with no norm in its neck and heads, and a 2fc box head."""
    folder = tmp_path_factory.mktemp("source")
    settings = {
        "DATASETS.TRAIN": shapes,
        "DATASETS.TEST": shapes,
        "OUTPUT_DIR": folder,
        "SOLVER.MAX_ITER": 120,
    }
    settings |= {
        "MODEL.FPN.NORM": "",
        "MODEL.ROI_MASK_HEAD.NORM": "",
        "MODEL.ROI_BOX_HEAD.NUM_CONV": 0,
    }
    results = PANetTrainer(
        load_config("quick/mask_rcnn", TINY | settings | {"MODEL.ROI_BOX_HEAD.NUM_FC": 2})
    ).train()
    assert results["segm"]["AP"] > 15
    return folder, results["segm"]["AP"]


def test_training_starts_at_the_sources_accuracy_and_ends_as_panet(source, train, shapes):
    folder, train = train.folder, functools.partial(train, config="quick/panet")
    settings = {key: value for key, value in TINY.items() if re.search("INPUT|RPN|PER_IMAGE", key)}
    settings |= {"MODEL.WEIGHTS": source[0], "SOLVER.MAX_ITER": 12, "SOLVER.BASE_LR": 1e-4}
    done = train(shapes, settings)
    assert f"Step 0: segm AP {source[1]:.1f}" in done.err
    assert "start fresh: backbone.pan_path, roi_heads.mask_head.fc_branch" in done.err
    keys = " ".join(read_checkpoint(folder).weights)
    assert "pan_path" in keys and "box_head.fc1.3" in keys and "ramp" not in keys
    assert train(shapes, settings | {"SOLVER.MAX_ITER": 13}, resume=True).status == 0


def test_a_stock_run_folder_needs_no_config(source, panet, shapes, tmp_path):
    (tmp_path / "stock").mkdir()
    torch.save({"model": read_checkpoint(source[0]).weights}, tmp_path / "stock/model_final.pth")
    (tmp_path / "stock/config.yaml").write_text(
        read_checkpoint(source[0]).card.cfg.dump() + "THEIR_KEY: 1\n"
    )
    data = ["--data", shapes, "--val", shapes, "--output", tmp_path / "run"]
    done = panet("train", "--from", tmp_path / "stock/model_final.pth", *data, "SOLVER.MAX_ITER", 1)
    assert f"Step 0: segm AP {source[1]:.1f}" in done.err and done.status == 0


def test_classes_keep_their_rows_by_name(source, data, tmp_path):
    def rename(content):
        content["categories"] = [
            {"id": 1, "name": "triangle"},
            {"id": 2, "name": "new"},
            {"id": 3, "name": "new"},
        ]

    settings = {
        "MODEL.WEIGHTS": source[0],
        "DATASETS.TRAIN": edit_coco(data, rename),
        "OUTPUT_DIR": tmp_path / "run",
    }
    trainer = PANetTrainer(load_config("quick/panet", settings))
    trainer.resume_or_load(resume=False)
    old, new = read_checkpoint(source[0]).weights, trainer.model.cpu().state_dict()
    for layer, rows in (
        ("box_predictor.cls_score", 1),
        ("box_predictor.bbox_pred", 4),
        ("mask_head.predictor", 1),
    ):
        before, after = (state[f"roi_heads.{layer}.weight"].split(rows) for state in (old, new))
        assert torch.equal(after[0], before[2]) and not torch.equal(after[1], before[1])
        assert "cls" not in layer or torch.equal(after[2], before[3])


def test_a_model_zoo_file_brings_its_own_structure(shapes, tmp_path):
    cfg = model_zoo.get_config("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml")
    cfg.merge_from_list(pairs({k: v for k, v in NARROW.items() if "PANET" not in k and v != ""}))
    cfg.MODEL.DEVICE = "cpu"
    stock = build_model(cfg).eval()
    stock.backbone.bottom_up.stem.conv1.weight.data /= 1000
    arrays = {key: tensor.numpy() for key, tensor in stock.state_dict().items()}
    (tmp_path / "zoo.pkl").write_bytes(
        pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"})
    )
    settings = {
        "MODEL.WEIGHTS": tmp_path / "zoo.pkl",
        "DATASETS.TRAIN": shapes,
        "MODEL.DEVICE": "cpu",
    }
    trainer = PANetTrainer(load_config("quick/panet", settings | {"OUTPUT_DIR": tmp_path / "run"}))
    trainer.resume_or_load(resume=False)
    features = []
    for model in (stock, trainer.model.eval()):
        with torch.no_grad():
            maps = list(model.backbone(model.preprocess_image(batch()[:1]).tensor).values())[:4]
            pooled = model.roi_heads.box_pooler(maps, [batch()[0]["instances"].gt_boxes])
            features.append(model.roi_heads.box_head(pooled))
    torch.testing.assert_close(*features, atol=1e-4, rtol=1e-4)
    assert Predictor(tmp_path / "zoo.pkl").classes[:2] == ["person", "bicycle"]


@pytest.mark.parametrize("name", ["mask_4conv1fc", "det_4conv1fc", "det_2fc"])
def test_the_authors_checkpoints_convert(name, panet, tmp_path):
    reference = name.replace("det_4", "mask_4")
    state = {
        k: v for k, v in reference_weights(reference).items() if "mask" in name or "Mask_" not in k
    }
    content = {
        "model": state,
        "optimizer": {"state": {}},
        "step": 1,
        "train_size": 1,
        "batch_size": 16,
    }
    torch.save(content, tmp_path / "theirs.pth", _use_new_zipfile_serialization=False)
    assert panet("convert", tmp_path / "theirs.pth", "--output", tmp_path / "ours.pth").status == 0
    predictor = Predictor(tmp_path / "ours.pth")
    expected = dict(np.load(ROOT / f"tests/reference/{reference}.npz"))
    check_against(
        predictor.model, {k: v for k, v in expected.items() if "mask" in name or "mask" not in k}
    )
    assert (predictor.classes[79], predictor.card.category_ids[79]) == ("toothbrush", 90)
    if name == "det_4conv1fc":
        torch.save({"model": state | {"Extra.weight": torch.zeros(1)}}, tmp_path / "theirs.pth")
        assert (
            "Extra.weight"
            in panet("convert", tmp_path / "theirs.pth", "--output", tmp_path / "b.pth").err
        )


@torch.no_grad()
def test_torchvisions_mask_rcnn_converts(panet, tmp_path):
    theirs = torchvision.models.detection.maskrcnn_resnet50_fpn(weights=None, weights_backbone=None)
    image, boxes = torch.rand(3, 64, 96), torch.tensor([[5.0, 8, 60, 50], [0, 0, 96, 64]])
    for _ in range(20):  # Gives BN statistics that keep the values in range.
        theirs.backbone(torch.randn(2, 3, 64, 64))
    torch.save(theirs.eval().state_dict(), tmp_path / "tv.pth")
    panet("convert", tmp_path / "tv.pth", "--output", tmp_path / "ours.pth")
    predictor = Predictor(tmp_path / "ours.pth", ["MODEL.DEVICE", "cpu"])
    ours, ids, heads = predictor.model, predictor.card.category_ids, theirs.roi_heads
    their_maps = theirs.backbone(theirs.transform.normalize(image)[None])
    maps = list(ours.backbone(ours.preprocess_image([{"image": image * 255}]).tensor).values())
    scores, deltas = heads.box_predictor(
        heads.box_head(heads.box_roi_pool(their_maps, [boxes], [(64, 96)]))
    )
    masks = heads.mask_predictor(
        heads.mask_head(heads.mask_roi_pool(their_maps, [boxes], [(64, 96)]))
    )
    expected = [list(their_maps.values()), theirs.rpn.head(list(their_maps.values()))]
    expected += [(scores[:, [*ids, 0]], deltas.view(2, 91, 4)[:, ids].flatten(1)), masks[:, ids]]
    own = ours.roi_heads
    actual = [maps, ours.proposal_generator.rpn_head(maps)]
    actual += [own.box_predictor(own.box_head(own.box_pooler(maps[:4], [Boxes(boxes)])))]
    actual += [own.mask_head.layers(own.mask_pooler(maps[:4], [Boxes(boxes)]))]
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["panet_R_50_1x", "panet_cascade_R_50_1x"])
def test_train_net_runs_lazy_configs(name, script, panet, shapes, tmp_path):
    config, run = ROOT / f"configs/lazy/{name}.py", tmp_path / "run"
    settings = [
        *(f"model.backbone.bottom_up.{part}.norm=BN" for part in ("stem", "stages")),
        *(f"dataloader.{split}.dataset.names='{shapes}'" for split in ("train", "test")),
        *(
            "dataloader.train.total_batch_size=1",
            "dataloader.train.mapper.augmentations.0.short_edge_length=64",
        ),
        *(
            "dataloader.test.mapper.augmentations.0.short_edge_length=64",
            "model.roi_heads.batch_size_per_image=8",
        ),
        *(
            "model.proposal_generator.post_nms_topk=[8,8]",
            "train.max_iter=1",
            f"train.output_dir='{run}'",
        ),
    ]
    assert script("--config-file", config, *settings, "train.init_checkpoint=''").status == 0
    assert read_checkpoint(run).weights["roi_heads.mask_head.predictor.bias"].shape == (3,)
    assert script("--config-file", config, "--eval-only", "--resume", *settings).status == 0
    assert (run / "inference/results.json").read_text() == (run / "results.json").read_text()
    # A checkpoint must never make us run a Python file.
    assert "give that file" in panet("eval", run, "--data", shapes).err


def test_tta_scores_and_votes(trained, shapes, panet):
    plain, augmented = (
        json.loads(panet("eval", trained, "--data", shapes, "--json", *tta).out)
        for tta in ([], ["--tta"])
    )
    assert plain != augmented and augmented["segm"]["AP50"] > 50
    predictor = Predictor(trained, ["MODEL.DEVICE", "cpu"])
    boxes = torch.tensor(
        [[0.0, 0, 100, 100], [4, 0, 104, 100], [2, 0, 102, 100], [30, 0, 130, 100]]
    )
    scores, classes = torch.tensor([0.75, 0.25, 0.2, 0.1]), torch.tensor([0, 0, 1, 0])
    merged = PANetWithTTA(predictor.cfg, predictor.model)._merge_detections(
        boxes, [*scores], [*classes], (200, 200)
    )
    assert merged.pred_boxes.tensor.tolist() == [[1, 0, 101, 100], [2, 0, 102, 100]]
