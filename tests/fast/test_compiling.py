"""What guards a job from a compiler or a CUDA graph that goes wrong."""

import copy

import pytest
import torch
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage
from padded import R18, config, scene
from torch import nn

from panet_d2 import accelerate
from panet_d2.fast import compile_model, compiling, graphs, use_plain_path
from panet_d2.fast.compiling import pays_to_compile
from panet_d2.fast.precision import compute_dtype
from panet_d2.layers.ramp import Ramp


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        self.ramp = Ramp(3)
        self.ramp.begin()

    def forward(self, x):
        return self.ramp(x, self.layers(x)).square().sum(0)


class FailsBackward(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda *_: 1 / 0)


BACKENDS = {
    "sound": lambda graph, _: graph,
    "does not build": lambda *_: 1 / 0,
    "differs": lambda graph, _: lambda *inputs: [x * 2 for x in graph(*inputs)],
    "fails backward": lambda graph, _: lambda *x: list(map(FailsBackward.apply, graph(*x))),
}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_run_ends_the_same_whatever_the_compiler_does(backend, monkeypatch):
    lines, ends, start = [], [], Noisy()
    monkeypatch.setattr(compiling, "give_way", lambda *line: lines.append(line))
    torch.compiler.reset()
    compiled = compiling.Compiled(Noisy.forward, torch.clone, backend=BACKENDS[backend])
    for run in (lambda model, _, x: model(x), compiled):
        model = copy.deepcopy(start)
        torch.manual_seed(0)
        with EventStorage() as storage:
            for size in (5, 5, 5, 7, 5):
                run(model, None, torch.randn(size, 4)).sum().backward()
                storage.step()
        ends.append([model.state_dict(), [p.grad for p in model.parameters()], torch.rand(1)])
    torch.testing.assert_close(*ends)
    assert len(lines) == (backend != "sound")


def test_other_models_have_their_backbone_compiled_under_the_same_keys(monkeypatch):
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda function, **_: compiled.append(1) or function)
    model = accelerate(build_model(config("quick/panet", R18 | {"MODEL.DEVICE": "cpu"}))).eval()
    keys, twin = list(model.state_dict()), copy.deepcopy(compile_model(model))
    with torch.no_grad():
        twin(scene()), twin(scene())
    assert compiled == [1] and list(twin.state_dict()) == keys
    assert twin.backbone.forward.backbone is twin.backbone
    assert "forward" not in vars(use_plain_path(twin).backbone)


def test_only_a_long_job_on_a_gpu_is_compiled():
    pytest.importorskip("triton")
    assert pays_to_compile("cuda:1", steps=90_000) and pays_to_compile("cuda", images=10**6)
    assert not pays_to_compile("cuda", steps=3000) and not pays_to_compile("cpu", steps=90_000)


@pytest.mark.parametrize(
    ("has_bfloat16", "accelerated", "training", "inference"),
    [
        (True, True, torch.bfloat16, torch.bfloat16),
        (True, False, torch.bfloat16, torch.float32),
        (False, True, torch.float16, torch.float32),
    ],
)
def test_automatic_precision_on_a_gpu(has_bfloat16, accelerated, training, inference, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
    cfg = config("quick/panet", {"MODEL.DEVICE": "cuda", "SPEED.ACCELERATE": accelerated})
    assert [compute_dtype(cfg, training=mode) for mode in (True, False)] == [training, inference]


@pytest.fixture
def recordings(monkeypatch):
    """Without a GPU, a stand-in that, like a graph, reads and writes fixed tensors alone."""
    made, record = [], graphs.Graphs._record

    def emulate(_, run):
        outputs = run()
        return outputs, lambda: [a.copy_(b) for a, b in zip(outputs, run(), strict=True)]

    def counted(*arguments):
        made.append(1)
        return (record if torch.cuda.is_available() else emulate)(*arguments)

    monkeypatch.setattr(graphs.Graphs, "_record", counted)
    return made


@torch.no_grad()
def test_graphs_serve_a_few_sizes_and_follow_the_model(recordings, monkeypatch):
    monkeypatch.setattr(graphs, "_MOST_GRAPHS", 1)
    eager = accelerate(build_model(config("quick/panet", R18))).eval()
    eager.pads_on_cpu = True
    replayed = accelerate(copy.deepcopy(eager), cuda_graphs=True)

    def compare(*sizes):
        batches = [scene((0,), size) for size in sizes]
        results = ([model.padded_detections(x) for x in batches] for model in (replayed, eager))
        torch.testing.assert_close(*results)

    compare((60, 60), (50, 64), (64, 40), (90, 60), (90, 60))
    assert len(recordings) == 1  # The first three share a canvas, and the next finds no room.
    for model in (replayed, eager):
        model.roi_heads.box_predictor.test_topk_per_image = 5
    compare((60, 60), (60, 60))
    assert len(recordings) == 2
    for model in (replayed, eager):
        model.backbone.bottom_up.stem.conv1.weight.neg_()
    compare((60, 60), (60, 60), (60, 60))
    assert len(recordings) == 3
    for model in (replayed, eager):
        model.backbone.register_forward_hook(lambda _, __, maps: {k: -maps[k] for k in maps})
    compare((60, 60), (60, 60))
    assert len(recordings) == 3


def test_a_graph_that_replays_wrongly_gives_way(monkeypatch):
    lines, runner = [], graphs.Graphs()
    monkeypatch.setattr(graphs, "give_way", lambda *line: lines.append(line))
    monkeypatch.setattr(graphs.Graphs, "_record", lambda *_: ([torch.zeros(1)], lambda: None))
    results = [
        runner(lambda x: [x + 1], torch.nn.ReLU(), None, torch.ones(1) * n)[0].item()
        for n in range(4)
    ]
    assert results == [1, 2, 3, 4] and len(lines) == 1


def test_graphs_are_refused_where_they_cannot_apply():
    with pytest.raises(ValueError, match="CUDA_GRAPHS needs"):
        accelerate(build_model(config("quick/panet_keypoints", R18)), cuda_graphs=True)
