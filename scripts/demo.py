"""Train, evaluate and predict on generated shapes, with the commands that real data takes."""

import shlex
import shutil
import sys
from pathlib import Path

import panet_cli
from panet_d2.data.synthetic import generate_shapes

FOLDER = Path("output/demo")
SETTINGS = "SOLVER.MAX_ITER 300 SOLVER.WARMUP_ITERS 20"
SETTINGS += (
    " MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 64 INPUT.MIN_SIZE_TRAIN 144,176 INPUT.MIN_SIZE_TEST 160"
)


def main() -> int:
    shutil.rmtree(FOLDER, ignore_errors=True)
    train = generate_shapes(FOLDER / "train", 200, seed=0)
    val = generate_shapes(FOLDER / "val", 20, seed=1)
    print(f"The demo's data is generated: overlapping discs, squares and triangles, in {FOLDER}")
    for command in (
        f"train --data {train} --val {val} --config quick/panet --output {FOLDER}/run {SETTINGS}",
        f"predict {FOLDER}/run {val} --output {FOLDER}/predictions --threshold 0.3",
    ):
        print(f"\n$ panet {command}", flush=True)
        if status := panet_cli.main(shlex.split(command)):
            return status
    print(f"\nThe overlays are in {FOLDER}/predictions/overlays")
    return 0


if __name__ == "__main__":
    sys.exit(main())
