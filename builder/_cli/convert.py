"""Bring a model to another opset or to standard ops, with the same results."""

import argparse
from functools import partial

from builder._cli._files import add_files
from builder._models.saving import save
from builder._models.transforms import converted


def configure(parser: argparse.ArgumentParser) -> None:
    add_files(parser)
    parser.add_argument("--opset", type=int, metavar="N", help="the opset of the result")
    parser.add_argument(
        "--standard", action="store_true", help="replace onnxruntime's own ops and those of ai.onnx.ml by standard ones"
    )


def run(arguments: argparse.Namespace) -> int:
    save(arguments.output, partial(converted, arguments.file, arguments.opset, arguments.standard))
    return 0
