from types import SimpleNamespace

import pytest
import torch
from padded import R18, config
from torch.profiler import DeviceType

from panet_d2 import read_dataset
from panet_d2.bench import targets
from panet_d2.bench.contenders import make_contender
from panet_d2.bench.counting import count_work, tally
from panet_d2.bench.workload import Case
from panet_d2.fast.rcnn import FastGeneralizedRCNN


def test_each_gpu_row_is_judged_against_the_faster_stock_model(panet, monkeypatch):
    def benchmark(cfg, weights, records, *, names, cases, runs):
        seconds = {"ours": 3, "compiled": 2, "detectron2": 10, "mixed": 8}
        asked.append((cfg.MODEL.BACKBONE.NAME, cases[0].training, cases[0].batch))
        return [
            {"model": name, "network_seconds": seconds[name], "seconds": seconds[name] + 2}
            | {"stages": {"read": 1}, "peak_memory_mb": 5, "counts": {"kernels": 7, "waits": 1}}
            for name in names
        ]

    asked = []
    monkeypatch.setattr(targets, "benchmark", benchmark)
    monkeypatch.setattr(targets, "TARGETS", dict.fromkeys(("cpu", "cuda"), targets.TARGETS["cuda"]))
    monkeypatch.setattr(targets.importlib.util, "find_spec", lambda name, *_: None)
    rows = targets.measure_targets()["speed"]
    assert [row["models"][1]["ratio"] for row in rows] == [0.25] * 4 + [0.4, None]
    assert [case[1:] for case in asked[:4]] == [(False, 1), (False, 8), (True, 2), (True, 8)]
    assert "timm" in asked[5][0] and rows[5]["models"][0]["seconds"] == 4
    printed = panet("bench", "--targets").out
    assert all(text in printed for text in ("waits", "ultralytics is not", "AP is not compared"))


def test_the_targets_compare_a_trained_models_mask_ap(trained, shapes, monkeypatch):
    monkeypatch.setattr(targets, "TARGETS", {"cpu": (), "cuda": ()})
    accuracy = targets.measure_targets(str(trained), dataset=read_dataset(shapes))["accuracy"]
    assert accuracy["fast"] == pytest.approx(accuracy["plain"], abs=1) and accuracy["plain"] > 30


@pytest.mark.parametrize(
    ("case", "stages"),
    [
        (Case(True, (64, 96), 2), ["read", "forward", "backward", "optimizer"]),
        (Case(False, (64, 96), 2, detections=3), ["read", "whole network", "paste"]),
        (Case(False, (64, 96), 2, detections=3, folder=True), ["whole network", "paste"]),
    ],
)
def test_timing_leaves_a_model_on_the_padded_passes(case, stages, shapes, monkeypatch):
    monkeypatch.setattr(FastGeneralizedRCNN, "pads_on_cpu", True)
    run = make_contender("ours", config("quick/panet", R18), "", case)
    seconds = run(read_dataset(shapes).records[:2])
    assert [stage for stage in seconds if stage != "ignored"] == stages and run.model.pads()


def test_counting():
    x = torch.ones(3, 3)
    assert count_work(lambda: (x @ x).softmax(1), cuda=False) == {"operators": 2}

    def event(name, device, start, annotation=False):
        span = SimpleNamespace(start=start, end=start + 10)
        return SimpleNamespace(
            name=name, device_type=device, time_range=span, is_user_annotation=annotation
        )

    host, gpu = DeviceType.CPU, DeviceType.CUDA
    events = [event("counted pass", host, 0, True), event("counted pass", gpu, 5, True)]
    events += [event("gemm", gpu, 2), event("cudaStreamSynchronize", host, 4)]
    events += [event("cudaDeviceSynchronize", host, 12)]
    assert tally(events, cuda=True) == {"kernels": 1, "waits": 1}
