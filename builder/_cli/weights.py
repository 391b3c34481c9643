"""List a model's tensors: the role of each, the reason for it, its ties, and whether a gradient reaches it."""

import argparse

from builder._cli._terminal import say
from builder._inspect.weights import weights_report
from builder._models.importing.model import import_model


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a model, binary or in one of onnx's text formats")


def run(arguments: argparse.Namespace) -> int:
    say(weights_report(import_model(arguments.file, tuning=True)[0]))
    return 0
