"""Remove from a model what does nothing, fold its small constants and merge equal nodes."""

import argparse
from functools import partial

from builder._cli._files import add_files
from builder._cli.check import _shape
from builder._models.saving import save
from builder._models.transforms import rewrite_at


def configure(parser: argparse.ArgumentParser) -> None:
    add_files(parser)
    add = parser.add_argument
    add("--shape", type=_shape, action="append", default=[], metavar="NAME=1,3,32,32", help="fix an input's sizes")


def run(arguments: argparse.Namespace) -> int:
    save(arguments.output, partial(rewrite_at, arguments.file, None, input_shapes=dict(arguments.shape) or None))
    return 0
