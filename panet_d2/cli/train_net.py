"""What ``train_net.py`` does with detectron2's usual arguments."""

import functools
from argparse import Namespace

from ..config import load_config, on_gpu, parse_overrides
from ..evaluation.eval_only import evaluate_config
from ..training.distributed import launch
from ..training.train import train
from .console import print_scores

__all__ = ["run"]


def run(args: Namespace) -> None:
    if not args.config_file:
        raise ValueError("Give a --config-file, such as configs/quick/panet.yaml")
    config, settings = args.config_file, parse_overrides(args.opts)
    places = {k: vars(args)[k] for k in ("num_gpus", "num_machines", "machine_rank", "dist_url")}
    if args.eval_only:
        cuda = on_gpu(load_config(config, settings))
        launch(functools.partial(_evaluate, config, settings, args.resume), cuda, *places.values())
    else:
        # As in detectron2, a config without DATASETS.TEST trains on all of its data.
        result = train(
            config=config, settings=settings, resume=args.resume, hold_out=False, **places
        )
        print_scores(result.get("scores", {}))


def _evaluate(config: str, settings: dict, resume: bool) -> None:
    print_scores(evaluate_config(config, settings, resume=resume))
