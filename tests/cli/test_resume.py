import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from helpers import ENVIRONMENT, PANET, ROOT, edit_coco, pairs

from panet_d2.training import step
from panet_d2.training.run_folder import RunFolder
from panet_d2.weights.checkpoint import read_checkpoint

RUN = {
    "MODEL.DEVICE": "cpu",
    "INPUT.MIN_SIZE_TRAIN": (64, 96),
    "SOLVER.MAX_ITER": 6,
    "SOLVER.EMA_DECAY": 0.9,
    "TEST.EVAL_PERIOD": 3,
}


def final_state(folder):
    checkpoint = read_checkpoint(folder / "model_final.pth")
    return (
        checkpoint.weights,
        checkpoint.training["step"]["optimizer"],
        checkpoint.training["validation"]["best"],
    )


def after_step(monkeypatch, number, action):
    original = step.TrainingStep.__call__

    def call(self, batch, steps_done):
        losses = original(self, batch, steps_done)
        if steps_done + 1 == number:
            action()
        return losses

    monkeypatch.setattr(step.TrainingStep, "__call__", call)


# Step 3 is followed by a validation, which the signal cuts short.
@pytest.mark.parametrize(
    ("number", "at", "optimizer"), [(signal.SIGTERM, 2, "SGD"), (signal.SIGINT, 3, "AdamW")]
)
def test_a_stopped_run_ends_like_an_unbroken_one(number, at, optimizer, train, shapes, monkeypatch):
    settings = RUN | {"SOLVER.OPTIMIZER": optimizer}
    train(shapes, settings)
    unbroken = final_state(train.folder)
    shutil.rmtree(train.folder)
    after_step(monkeypatch, at, lambda: os.kill(os.getpid(), number))
    stopped = train(shapes, settings)
    assert stopped.status == 128 + number and f"saved at step {at}" in stopped.err
    assert train(shapes, settings, resume=True).status == 0
    torch.testing.assert_close(final_state(train.folder), unbroken, atol=0, rtol=0)
    assert [row["iteration"] for row in RunFolder(train.folder).metrics() if "segm/AP" in row] == [
        2,
        5,
    ]


def test_an_image_that_goes_bad_is_named_and_the_run_saved(train, shapes, data, monkeypatch):
    after_step(monkeypatch, 2, lambda: (data / "0003.jpg").write_text("spoilt"))
    done = train(data, {"SOLVER.MAX_ITER": 6}, val=shapes)
    assert done.status == 2 and "0003.jpg" in done.err and "is saved at step" in done.err
    shutil.copy(shapes / "0003.jpg", data)
    assert train(data, {"SOLVER.MAX_ITER": 6}, val=shapes, resume=True).status == 0


def test_resuming_says_what_it_finds(train, shapes):
    assert "starts at step 0" in train(shapes, resume=True).err
    assert "4 of 4 steps done" in train(shapes, resume=True).err
    refused = train(shapes, {"MODEL.PANET.POOLING.FUSION": "sum"}, resume=True)
    assert refused.status == 2 and "MODEL.PANET.POOLING.FUSION from max to sum" in refused.err
    assert "SOLVER.MAX_ITER from 4 to 6" in train(shapes, {"SOLVER.MAX_ITER": 6}, resume=True).err
    assert read_checkpoint(train.folder / "model_final.pth").training["steps_done"] == 6


def test_a_failed_write_keeps_the_old_checkpoint(train, shapes, monkeypatch):
    def fail(_, file):
        file.write(b"half")
        raise RuntimeError("no space left")

    train(shapes, {"DATASETS.HOLDOUT": 0.0})
    before = (train.folder / "model_final.pth").read_bytes()
    monkeypatch.setattr(torch, "save", fail)
    done = train(shapes, {"SOLVER.MAX_ITER": 5}, resume=True)
    assert done.status == 2 and "disk full" in done.err
    assert (train.folder / "model_final.pth").read_bytes() == before


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.001)


def test_a_kill_inside_a_save_resumes_from_the_folder_alone(panet, shapes, config_file, tmp_path):
    words = [
        "train",
        "--data",
        shapes,
        "--val",
        shapes,
        "--config",
        config_file,
        *pairs(RUN),
        "SOLVER.CHECKPOINT_PERIOD",
        1,
    ]
    run = tmp_path / "killed"
    with subprocess.Popen(
        [*PANET, *map(str, words), "--output", run], stderr=subprocess.PIPE, env=ENVIRONMENT
    ) as process:
        wait_for(
            lambda: (run / "last_checkpoint").exists() and any(run.glob(".*.pth.partial")), process
        )
        process.kill()
    assert panet("train", "--resume", "--output", run, "MODEL.DEVICE", "cpu").status == 0
    panet(*words, "--output", tmp_path / "unbroken")
    torch.testing.assert_close(final_state(run), final_state(tmp_path / "unbroken"), atol=0, rtol=0)
    assert not any(run.glob(".*.partial"))


RANK_SCRIPT = """
import json, sys, torch
from detectron2.utils import comm
from panet_d2 import PANetTrainer, Predictor, load_config, read_dataset
from panet_d2.training.distributed import launch
from panet_d2.evaluation.loop import evaluate

def work():
    config, trained, shapes, *settings = sys.argv[1:]
    for norm in ("GN", "SyncBN"):
        parts = ("FPN", "ROI_BOX_HEAD", "ROI_MASK_HEAD")
        norms = [x for part in parts for x in (f"MODEL.{part}.NORM", norm)]
        trainer = PANetTrainer(load_config(config, [*settings, *norms, "OUTPUT_DIR", norm]))
        trainer.train()
        torch.save(dict(trainer.model.named_parameters()), f"{norm}{comm.get_rank()}.pt")
    predictor = Predictor(trained, ["MODEL.DEVICE", "cpu"])
    scores = evaluate(predictor.model, predictor.card, read_dataset(shapes))
    torch.save(scores, f"scores{comm.get_rank()}.pt")

launch(work, cuda=False)
"""


def test_two_processes_under_torchrun_agree(trained, shapes, data, config_file, tmp_path, panet):
    # One image has an object, so in every step some process has no foreground.
    edit_coco(data, lambda c: c.update(annotations=c["annotations"][:1]))
    (tmp_path / "ranks.py").write_text(RANK_SCRIPT)
    settings = {
        "DATASETS.TRAIN": data,
        "MODEL.DEVICE": "cpu",
        "SOLVER.IMS_PER_BATCH": 4,
        "SOLVER.ACCUMULATION_STEPS": 2,
    }
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
    ]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, "ranks.py", config_file, trained, shapes, *pairs(settings)]
    subprocess.run(
        command,
        cwd=tmp_path,
        env=ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo"},
        check=True,
        timeout=200,
    )
    for norm in ("GN", "SyncBN"):
        torch.testing.assert_close(
            *(torch.load(tmp_path / f"{norm}{r}.pt") for r in (0, 1)), atol=0, rtol=0
        )
    alone = panet("eval", trained, "--data", shapes, "--json", "MODEL.DEVICE", "cpu").out
    for rank in (0, 1):
        assert f'"AP": {torch.load(tmp_path / f"scores{rank}.pt")["segm"]["AP"]}' in alone


def test_train_net_starts_two_processes_and_both_stop_on_a_signal(shapes, config_file, tmp_path):
    settings = {
        "DATASETS.TRAIN": shapes,
        "OUTPUT_DIR": tmp_path,
        "MODEL.DEVICE": "cpu",
        "SOLVER.MAX_ITER": 9999,
    }
    command = [
        sys.executable,
        ROOT / "train_net.py",
        "--config-file",
        config_file,
        "--num-gpus",
        "2",
    ]
    command += ["--dist-url", "auto", *pairs(settings)]
    environment = ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        wait_for(lambda: RunFolder(tmp_path).metrics(), process)
        process.terminate()
        errors = process.communicate(timeout=100)[1]
    assert process.returncode == 143 and "is saved at step" in errors and "Traceback" not in errors
    assert read_checkpoint(tmp_path).training["steps_done"] >= 10
