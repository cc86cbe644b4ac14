"""SIGKILL a run at random moments, resume it each time, and compare it with an unbroken one.

Usage: python benchmarks/killing.py DATA [KILLS]
"""

import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import torch

import panet_cli
import panet_d2.cli.train  # noqa: F401  Loaded once, so that no kill is spent on imports.
from panet_d2.weights.checkpoint import read_checkpoint

SMALL = "MODEL.DEVICE cpu INPUT.MIN_SIZE_TRAIN (96,128) INPUT.MIN_SIZE_TEST 96"
SMALL += " MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 16 MODEL.RPN.POST_NMS_TOPK_TEST 20"
SMALL += " DATASETS.HOLDOUT 0.03 SOLVER.CHECKPOINT_PERIOD 3 TEST.EVAL_PERIOD 12"
LONGEST_LIFE, STEPS_A_KILL = 8.0, 6


def train(data: str, folder: Path, steps: int) -> None:
    words = ["train", "--config", "quick/panet", "--data", data, "--output", str(folder)]
    sys.exit(panet_cli.main([*words, "--resume", *SMALL.split(), "SOLVER.MAX_ITER", str(steps)]))


def unfinished(folder: Path) -> bool:
    return any(folder.glob(".*.pth.partial"))


def main(data: str, kills: int = 20) -> None:
    moments, inside = random.Random(0), 0

    def start(folder: Path) -> multiprocessing.process.BaseProcess:
        arguments = data, folder, STEPS_A_KILL * kills
        process = multiprocessing.get_context("fork").Process(target=train, args=arguments)
        process.start()
        return process

    with tempfile.TemporaryDirectory() as scratch:
        killed, unbroken = Path(scratch, "killed"), Path(scratch, "unbroken")
        for number in range(kills):
            process, began = start(killed), time.time()
            time.sleep(moments.uniform(0, LONGEST_LIFE))
            while number % 3 == 0 and process.is_alive() and not unfinished(killed):
                time.sleep(0.001)
            if not process.is_alive():
                sys.exit(f"The run ended by itself, with status {process.exitcode}")
            process.kill()
            process.join()
            inside += any(p.stat().st_mtime > began for p in killed.glob(".*.pth.partial"))
        for folder in (killed, unbroken):
            start(folder).join()
        ends = (read_checkpoint(f / "model_final.pth").weights for f in (killed, unbroken))
        torch.testing.assert_close(*ends, atol=0, rtol=0)
    print(f"{kills} kills, {inside} inside a save; the weights equal an unbroken run's")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
