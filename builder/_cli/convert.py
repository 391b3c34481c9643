"""Bring a model to another opset, with the same results."""

import argparse
from functools import partial

from builder._cli._files import add_files
from builder._models.export import check_opset
from builder._models.saving import save
from builder._models.transforms import rewrite_at


def configure(parser: argparse.ArgumentParser) -> None:
    add_files(parser)
    parser.add_argument("--opset", type=int, required=True, metavar="N", help="the opset of the result")


def run(arguments: argparse.Namespace) -> int:
    save(arguments.output, partial(rewrite_at, arguments.file, check_opset(arguments.opset)))
    return 0
