"""The Triton kernels: on a GPU if there is one, and else in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import torchvision
from detectron2.layers import ROIAlign
from detectron2.structures import Boxes, pairwise_iou
from helpers import DEVICE, ENVIRONMENT, ROOT

from panet_d2.fast.kernels import boxes as box_kernels
from panet_d2.fast.kernels import checked, group_norm, roi_align

RUNS = DEVICE == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"
runs_kernels = pytest.mark.skipif(not RUNS, reason="test_in_the_interpreter runs it")
needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
device = torch.device(DEVICE)


@needs_triton
@pytest.mark.skipif(RUNS, reason="the kernels run here")
def test_in_the_interpreter():
    """In a process of its own, since Triton chooses its mode when it is imported."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    environment = ENVIRONMENT | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(
        [*command, "-k", "equals"], capture_output=True, text=True, env=environment, cwd=ROOT
    )
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout


@runs_kernels
@pytest.mark.parametrize(
    ("dtype", "samples", "aligned", "own_level"),
    [(torch.float32, 2, False, False), (torch.float16, 0, True, True)],
)
def test_roi_align_equals_torchvision(dtype, samples, aligned, own_level):
    size, scales = (1, 2), [0.25, 0.125]
    maps = [torch.randn(2, 6, side, side + 2, device=device).to(dtype) for side in (8, 4)]
    ordinary, empty, outside = [1, 2.5, 3, 21, 17], [0, 9, 9, 9, 9], [1, -70, -60, -50, -40]
    rois = torch.tensor([ordinary, empty, outside, [0, 25, 20, 47, 39.0]], device=device)
    levels = torch.tensor([0, 0, 1, 1], device=device) if own_level else None
    pools = [ROIAlign(size, scale, samples, aligned) for scale in scales]

    def expected(*maps):
        grids = torch.stack([pool(x, rois) for pool, x in zip(pools, maps, strict=True)])
        return grids[levels, torch.arange(len(rois))][None] if own_level else grids

    def actual(*maps):
        return roi_align.pool_levels(list(maps), rois, levels, pools, use_kernel=True)

    checked.assert_same_function(actual, expected, maps)
    assert checked.usable("ROIAlign", device, dtype, 6, own_level, size, samples, aligned)
    none = roi_align.pool_levels(maps, rois[:0], None, pools, True)
    assert none.shape == (2, 0, 6, *size)
    broken = torch.tensor([[7, float("nan"), 0, float("inf"), 5]], device=device)
    assert not roi_align.pool_levels(maps, broken, None, pools, True).any()


@runs_kernels
@pytest.mark.parametrize(
    ("dtype", "shape", "groups", "relu"),
    [
        (torch.float32, (2, 24, 19, 15), 8, True),
        (torch.float16, (3, 32, 7, 7), 32, False),
        (torch.float32, (0, 24, 7, 7), 8, True),
    ],
)
def test_group_norm_equals_torchs(dtype, shape, groups, relu):
    torch.manual_seed(0)
    norm = torch.nn.GroupNorm(groups, shape[1]).to(device)
    x = (torch.randn(shape, device=device) + 100 * (dtype == torch.float32)).to(dtype)
    output = group_norm.fused_group_norm(x, norm, relu)
    assert output.dtype == dtype and output.permute(0, 2, 3, 1).is_contiguous()
    finish = F.relu if relu else torch.clone
    checked.assert_same_function(
        lambda *inputs: group_norm._by_kernel(*inputs, groups, norm.eps, relu),
        lambda x, *affine: finish(F.group_norm(x, groups, *affine)),
        [x, *torch.randn(2, shape[1], device=device)],
    )


def random_boxes(*shape):
    corner = torch.rand(*shape, 2, device=device) * 60
    return torch.cat([corner, corner + torch.rand(*shape, 2, device=device) * 40], -1)


@runs_kernels
@pytest.mark.parametrize("limit", [7, 400])
def test_nms_equals_torchvisions(limit):
    boxes, labels = random_boxes(3, 200), torch.randint(-1, 2, (3, 200), device=device)
    # Each box of a chain suppresses the next, and so saves the one after.
    boxes[1] = torch.arange(200.0)[:, None] * torch.tensor([2, 0, 2, 0]) + torch.tensor(
        [0, 0, 9, 9]
    )
    labels[1, :70], labels[2] = 0, -1
    assert checked.usable("NMS", device)
    kept = box_kernels.nms(boxes, labels, 0.5, limit, use_kernel=True)
    for row, corners, label in zip(kept.tolist(), boxes, labels, strict=True):
        expected = []
        for own in ((label == value).nonzero()[:, 0] for value in (0, 1)):
            expected += own[torchvision.ops.nms(corners[own], -own.float(), 0.5)].tolist()
        assert row == (sorted(expected) + [-1] * limit)[:limit]


@runs_kernels
def test_matching_equals_detectron2s():
    objects, boxes = random_boxes(2, 4), random_boxes(1, 700)
    objects[1, 2:] = 0
    assert checked.usable("box matching", device)
    results = box_kernels.best_overlaps(objects, boxes, use_kernel=True)
    for real, *actual in zip((objects[0], objects[1, :2]), *results, strict=True):
        iou = pairwise_iou(Boxes(real), Boxes(boxes[0]))
        expected = [*iou.max(0), (iou == iou.amax(1, keepdim=True)).any(0)]
        torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@runs_kernels
def test_what_the_compiler_is_told_equals_what_the_kernels_give():
    x, affine = torch.randn(1, 3, 3, 4, device=device), torch.ones(4, device=device)
    boxes, ops = random_boxes(1, 2), torch.ops.panet_d2
    rois, labels = F.pad(boxes[0], (1, 0)), torch.zeros(1, 2, dtype=torch.int32, device=device)
    for operator, arguments in {
        ops.roi_align: ([x.requires_grad_()], rois, None, [0.05], [1, 1], 1, True),
        ops.group_norm: (x, affine.requires_grad_(), affine.detach() * 2, 2, 1e-5, True),
        ops.nms: (boxes, labels, 0.5, 3, True),
        ops.best_overlaps: (boxes, boxes * 2, True),
    }.items():
        torch.library.opcheck(operator, arguments)


@pytest.fixture
def fresh_verdicts(monkeypatch):
    monkeypatch.setattr(checked, "_passed", set())
    monkeypatch.setattr(checked, "_given_up", set())


def with_launch(monkeypatch, launch):
    for module in (roi_align, group_norm, box_kernels):
        monkeypatch.setattr(module, "launch", launch)


@needs_triton
@pytest.mark.parametrize("capability", [75, 80, 90])
def test_every_kernel_builds_for(capability, monkeypatch, tmp_path):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from panet_d2.fast.kernels import programs

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    built = set()

    def build(name, grid, *arguments, **constants):
        program = getattr(programs, name)
        options = {key: constants.pop(key) for key in list(constants) if key.islower()}
        types = dict(zip(program.arg_names, map(mangle_type, arguments), strict=False))
        if (key := (name, constants.get("BACKWARD"))) not in built:
            types |= dict.fromkeys(constants, "constexpr")
            source = triton.compiler.ASTSource(program, types, constants)
            assert triton.compile(source, GPUTarget("cuda", capability, 32), options).asm["cubin"]
            built.add(key)

    with_launch(monkeypatch, build)
    dtype = {75: torch.float16, 80: torch.bfloat16, 90: torch.bfloat16}[capability]
    stock = capability == 80  # The stock pooler's variant: one level a box, and adaptive sampling.
    cpu = torch.device("cpu")
    for name, settings in {
        "ROIAlign": (dtype, 256, stock, (7, 7), 0 if stock else 2, stock),
        "GroupNorm": (dtype, 256, 32, True),
        "NMS": (),
        "box matching": (),
    }.items():
        with pytest.raises(ArithmeticError, match="differ"):  # Nothing ran, and the check sees so.
            checked.CHECKS[name](cpu, *settings)
    assert {name for name, _ in built} == set(programs.__all__) and len(built) == 8


@pytest.mark.parametrize("fault", ["differs", "raises", "no Triton"])
def test_a_faulty_kernel_gives_way_with_one_line(fault, monkeypatch, caplog, fresh_verdicts):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    if fault == "no Triton":
        monkeypatch.setitem(sys.modules, "triton", None)
        monkeypatch.delitem(sys.modules, "panet_d2.fast.kernels.programs", raising=False)
        monkeypatch.delattr("panet_d2.fast.kernels.programs", raising=False)
    else:
        with_launch(monkeypatch, lambda *_, **__: 1 / (fault == "differs"))
    monkeypatch.setattr("panet_d2.fast.giving_way.logger.handlers", [caplog.handler])
    monkeypatch.setattr("panet_d2.fast.giving_way.logger.propagate", False)
    x, boxes = torch.randn(1, 8, 9, 9, device=device), random_boxes(1, 9)
    rois, labels = F.pad(boxes[0], (1, 0)), torch.zeros(1, 9, device=device)
    state = torch.get_rng_state()
    for _ in range(2):
        for run in (
            lambda use: roi_align.pool_levels([x], rois, None, [ROIAlign((2, 2), 0.1, 2)], use),
            lambda use: box_kernels.nms(boxes, labels, 0.3, 9, use),
            lambda use: box_kernels.best_overlaps(boxes[:, :2], boxes, use),
        ):
            torch.testing.assert_close(run(True), run(False), atol=0, rtol=0)
        assert group_norm.fused_group_norm(x, torch.nn.GroupNorm(2, 8).to(device), True) is None
    assert len(caplog.messages) == 4 and all("gives way" in line for line in caplog.messages)
    assert torch.equal(state, torch.get_rng_state())
