"""The GPU's path without a GPU. On the meta device, any wait or data-dependent shape raises."""

import pytest
import torch
from detectron2.layers import ROIAlign
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage
from helpers import SMALL_SOLO, SMALL_STLNET, full_batch
from padded import DEFAULT, R18, config, scene
from torch.compiler import set_stance
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from panet_d2 import accelerate
from panet_d2.fast import compiling, rcnn
from panet_d2.fast.batched.inputs import pack_objects
from panet_d2.fast.batched.mask_targets import draw_targets
from panet_d2.layers.ramp import ramps_in

META = {"MODEL.DEVICE": "meta"}
THREE_LEVELS = {
    "MODEL.FPN.IN_FEATURES": ["res4", "res5"],
    "MODEL.ROI_HEADS.IN_FEATURES": ["p4", "p5"],
    "MODEL.RPN.IN_FEATURES": ["p4", "p5", "p6"],
    "MODEL.ANCHOR_GENERATOR.SIZES": [[32]],
}
MODELS = {"quick/panet": R18, "quick/mask_rcnn": R18, "auto/panet": DEFAULT}


class DeviceOperators(TorchDispatchMode):
    """Lists the operators that run on the device, and refuses one that mixes it with the host."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if any(x.is_meta for x in [*inputs, *tree_leaves(result)] if isinstance(x, torch.Tensor)):
            mixes = len({x.device for x in inputs if x.dim()}) > 1
            assert not mixes or str(operator).split(".")[1] in ("mask_targets", "copy_", "index")
            self.names += [] if operator.is_view else [str(operator)]
        return result


@pytest.fixture(autouse=True)
def no_giving_way(monkeypatch):
    def raise_it(_, error):
        raise error

    monkeypatch.setattr(compiling, "give_way", raise_it)
    monkeypatch.setattr(rcnn.FastGeneralizedRCNN, "_padded_or_stock", lambda _, f, __, x: f(x))


def on_meta(name, settings):
    return accelerate(build_model(config(name, settings | META)))


def train(model, inputs):
    model.train().zero_grad()
    sum(model(inputs).values()).backward()


def infer(model, inputs):
    return model.eval().padded_detections(inputs)


@pytest.mark.parametrize("name", MODELS)
def test_no_wait_and_no_more_operators_for_a_larger_batch(name):
    model = on_meta(name, MODELS[name])
    for run, own in ((train, "roi_align_backward"), (infer, "nms")):
        lists = []
        for inputs in (scene((1, 0)), scene((3, 0, 9, 1, 2), (130, 90))):
            with EventStorage(), DeviceOperators() as operators:
                run(model, inputs)
            lists.append(operators.names)
        assert lists[0] == lists[1]
        assert {f"panet_d2.{own}.default", "panet_d2.group_norm.default"} <= set(lists[0])
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)


def test_mask_targets_are_drawn_without_a_wait():
    masks = pack_objects([item["instances"] for item in scene()], True, torch.device("meta")).masks
    with DeviceOperators():
        targets = draw_targets(torch.ones(3, 4, device="meta"), masks.spans[0], *masks[1:], 14)
    assert targets.shape == (3, 14, 14) and masks.limits.all()


@pytest.mark.parametrize("name", ["solo", "decoupled_solo", "solov2", "stlnet"])
def test_the_other_families_train_without_a_wait(name):
    model = on_meta(f"quick/{name}", (SMALL_STLNET if name == "stlnet" else SMALL_SOLO) | R18)
    with EventStorage(), DeviceOperators() as operators:
        train(model, full_batch())
        if name == "stlnet":
            assert model.eval()(full_batch())[0]["sem_seg"].shape == (4, 64, 96)
    assert name == "stlnet" or "panet_d2.group_norm_backward.default" in operators.names


@pytest.mark.parametrize("run", [train, infer])
@pytest.mark.parametrize("name", ["quick/panet", "auto/panet"])
def test_one_graph_serves_every_size_count_and_share(name, run, monkeypatch):
    def trial(_, function, model, device, arguments):  # The meta device has no values to compare.
        function(model, *arguments)
        return []

    def backend(graph, _):
        built.append(graph)
        return lambda *inputs: calls.append(graph) or graph(*inputs)

    monkeypatch.setattr(compiling.Compiled, "_trial", trial)
    monkeypatch.setattr(torch.compiler, "set_stance", lambda _: set_stance("fail_on_recompile"))
    torch.compiler.reset()
    model, built, calls = on_meta(name, MODELS[name] | THREE_LEVELS), [], []
    model.compile_passes(backend=backend)
    for ramp in ramps_in(model):
        ramp.steps = 2
        ramp.begin()
    batches = [((3, 1), (100, 130)), ((0, 0, 0), (200, 97)), ((9, 2, 0, 4), (160, 160))]
    with EventStorage() as storage:
        for objects, size in [*batches, batches[0]]:
            run(model, scene(objects, size))
            storage.step()
    assert (len(built), len(calls)) == (1, 1 + 4)
    assert {ramp.share for ramp in ramps_in(model)} == {1 if run is train else 0}


@pytest.mark.parametrize("kernels", [True, False])
def test_any_roi_align_layer_gets_the_kernel_unless_kernels_are_off(kernels):
    layer = accelerate(ROIAlign((7, 7), 0.25, 0), kernels=kernels)
    with DeviceOperators() as operators:
        grids = layer(torch.ones(1, 8, 9, 9, device="meta"), torch.ones(3, 5, device="meta"))
    assert grids.shape == (3, 8, 7, 7)
    assert ("panet_d2.roi_align.default" in operators.names) == kernels
