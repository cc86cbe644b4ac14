"""What ``train_net.py`` does with detectron2's usual arguments."""

import functools
from argparse import Namespace

from ..config import parse_overrides
from .eval import evaluate_config
from .train import in_processes, train

__all__ = ["run"]


def run(args: Namespace) -> int:
    if not args.config_file:
        raise ValueError("Give a --config-file, such as configs/quick/panet.yaml")
    overrides = parse_overrides(args.opts)
    job = evaluate_config if args.eval_only else train
    work = functools.partial(job, args.config_file, overrides, resume=args.resume)
    return in_processes(work, args, args.config_file, overrides)
