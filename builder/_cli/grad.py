"""Add a model's gradients to it: an input grad_Y for each Y of --of, and an output grad_X for each X of --wrt."""

import argparse
from functools import partial

from builder._cli._files import add_files
from builder._models.saving import save
from builder._models.transforms import differentiate


def configure(parser: argparse.ArgumentParser) -> None:
    add_files(parser)
    add = partial(parser.add_argument, nargs="+", action="extend")
    add("--wrt", metavar="X", help="inputs and initializers; by default all float inputs and weights")
    add("--of", metavar="Y", help="outputs; by default all float ones")


def run(arguments: argparse.Namespace) -> int:
    save(arguments.output, partial(differentiate, arguments.file, arguments.wrt, arguments.of))
    return 0
