"""The steps that are meant for a GPU, run on CPU tensors against the host's own way."""

import sys

import cv2
import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from helpers import tiny_config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data._utils.pin_memory import pin_memory

from panet_d2 import Predictor, read_dataset
from panet_d2.data import loader
from panet_d2.inference import detections, device
from panet_d2.inference.detections import model_input, run_model
from panet_d2.masks.paste import paste_as_edges, paste_as_rle, rles_from_edges


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(detections, "on_gpu", lambda _: True)
    for step in (device._RESIZE, device._PASTE):
        monkeypatch.setattr(step, "checked", False)
        monkeypatch.setattr(step, "failed", False)


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((3, 90, 131), (200, 291)),
        ((3, 700, 900), (61, 78)),
        ((5, 40, 50), (40, 33)),
        ((3, 8, 2000), (8, 320)),
        ((3, 800, 11), (320, 8)),
    ],
)
def test_resizing_follows_pillow(shape, size):
    image = torch.randint(256, shape, dtype=torch.uint8)
    assert device.can_resize(shape[1:], size) and not device.can_resize((2000, 2), (320, 1))
    ours = device._upload_and_resize(image, size, torch.device("cpu"))
    assert (ours.short() - device._host_resize(image, size)).abs().max() <= 1
    # From version 13, Pillow goes down first if that shrinks more, which changes the rounding.
    in_our_order = device._host_resize(device._host_resize(image, (shape[1], size[1])), size)
    assert (ours.short() - in_our_order).abs().float().mean() < 0.1


def test_pasting_equals_the_hosts_for_any_box():
    grids = torch.nn.functional.interpolate(torch.randn(40, 1, 4, 4) * 4, 28, mode="bicubic")
    grids = grids[:, 0].sigmoid()
    grids[0], grids[1], grids[2] = 0, 1, torch.rand(28, 28)  # The last has too many edges.
    boxes = (torch.rand(40, 2, 2).sort(1).values * torch.tensor([130, 90]) - 10).flatten(1)
    boxes[1:3], boxes[3, 2] = torch.tensor([0.0, 0, 110, 70]), boxes[3, 0]
    sizes = np.array([[70, 110]] * 30 + [[85, 60]] * 10)
    edges = paste_as_edges(grids, boxes, sizes).numpy()
    assert np.flatnonzero(edges[:, -1] >= 0).tolist() == [2]
    for part in (slice(30), slice(30, 40)):
        arguments = grids[part].numpy(), boxes[part].numpy(), *sizes[part][0].tolist()
        assert rles_from_edges(edges[part], *arguments) == paste_as_rle(*arguments)


def test_a_batch_is_pasted_without_a_wait_and_in_as_many_steps_as_one_image(monkeypatch):
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += 1
            return function(*args, **kwargs or {})

    monkeypatch.setattr(device._PASTE, "checked", True)
    monkeypatch.setattr(device._PASTE, "failed", False)
    counts = []
    for images in (1, 4):
        with torch.device("meta"):  # Here any wait for a value raises.
            fields = {"pred_boxes": Boxes(torch.ones(9, 4)), "mask_grids": torch.ones(9, 28, 28)}
        found = [Instances((64, 96), **fields) for _ in range(images)]
        with Counting() as mode:
            device.add_mask_edges(found, [(128, 192)] * images)
        assert all(instances.mask_edges.is_meta for instances in found)
        counts.append(mode.count)
    assert counts[0] == counts[1]
    image = torch.zeros(3, 20, 30, dtype=torch.uint8)
    assert device._upload_and_resize(image, (8, 12), torch.device("meta")).shape == (3, 8, 12)


@pytest.mark.parametrize("fault", [None, "raises", "differs"])
def test_results_are_the_hosts_even_if_a_step_is_broken(
    fault, trained, shapes, request, monkeypatch, caplog
):
    images = [cv2.resize(cv2.imread(path), (171, 125)) for path in sorted(shapes.glob("*.jpg"))]
    predictor = Predictor(trained, ["TEST.BATCH_SIZE", 2], threshold=0.5)
    expected = predictor(images)
    request.getfixturevalue("as_on_a_gpu")
    for trial in (device._RESIZE, device._PASTE) if fault else ():
        broken = {"raises": lambda *_: 1 / 0, "differs": lambda *a, f=trial.step: f(*a) // 2}
        monkeypatch.setattr(trial, "step", broken[fault])
    for ours, theirs in zip(predictor(images), expected, strict=True):
        ours, theirs = ours["instances"], theirs["instances"]
        assert len(ours) and ours.get_fields().keys() == theirs.get_fields().keys()
        torch.testing.assert_close(ours.scores, theirs.scores, atol=2e-3, rtol=0)
        assert (ours.pred_masks != theirs.pred_masks).sum() <= 4
    assert device._RESIZE.checked == device._PASTE.checked == (not fault)
    assert caplog.text.count("on the GPU gives way") == 2 * bool(fault)


def test_a_padded_batch_gives_the_same_objects_after_one_wait(
    trained, shapes, request, monkeypatch
):
    predictor = Predictor(trained, threshold=0.3)
    expected = predictor.detect(shapes)
    request.getfixturevalue("as_on_a_gpu")
    monkeypatch.setattr(predictor.model, "pads_on_cpu", True)
    monkeypatch.setattr(predictor.model, "inference", None)  # It waits for the counts.
    for ours, theirs in zip(predictor.detect(shapes), expected, strict=True):
        assert [d["segmentation"] for d in ours] == [d["segmentation"] for d in theirs] != []

    # On the meta device any wait raises, so the first one is the fetch of the results.
    def on_host(outputs, _):
        raise SystemExit(tuple(outputs[1]["instances"].mask_edges.shape))

    monkeypatch.setattr(device, "on_host", on_host)
    inputs = [model_input(predictor.cfg, np.zeros((50, 70, 3), "u1"), for_run_model=True)] * 2
    with pytest.raises(SystemExit) as reached:
        run_model(predictor.model.to("meta"), predictor.cfg, inputs)
    assert reached.value.code[1] == 4 * 70


def test_a_pinned_batch_is_the_same_batch(shapes, monkeypatch):
    """The loader's workers and its pinning, with a stand-in for the call that needs CUDA."""
    pinned = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x, *_: pinned.append(x) or x.clone())
    monkeypatch.setattr(loader, "usable_cores", lambda: 2)
    on_cpu, on_gpu = (
        loader.training_loader(
            tiny_config({"MODEL.DEVICE": name, "DATALOADER.NUM_WORKERS": 4}), read_dataset(shapes)
        )
        for name in ("cpu", "cuda")
    )
    assert [(one.num_workers, one.pin_memory) for one in (on_cpu, on_gpu)] == [(0, 0), (1, 1)]
    assert sys.platform != "linux" or on_gpu.multiprocessing_context.get_start_method() == "fork"
    batch = pin_memory([*next(iter(on_gpu)), ValueError("A bad image comes as its error")])
    assert pinned and isinstance(batch.pop(), ValueError)
    for ours, plain in zip(batch, next(iter(on_cpu)), strict=True):
        assert torch.equal(ours["image"], plain["image"])
        assert torch.equal(ours["instances"].gt_boxes.tensor, plain["instances"].gt_boxes.tensor)
