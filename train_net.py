#!/usr/bin/env python
"""Train or evaluate with detectron2's usual arguments. A DATASETS entry is a name or a path."""

import sys

from detectron2.engine import default_argument_parser

from panet_d2.cli import console, train_net

if __name__ == "__main__":
    arguments = default_argument_parser().parse_args()
    sys.exit(console.run(lambda: train_net.run(arguments)))
