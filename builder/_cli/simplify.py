"""Remove from a model what does nothing, fold its small constants and merge equal nodes."""

import argparse
from functools import partial

from builder._cli._files import add_files
from builder._models.saving import save
from builder._models.transforms import rewrite_at


def configure(parser: argparse.ArgumentParser) -> None:
    add_files(parser)


def run(arguments: argparse.Namespace) -> int:
    save(arguments.output, partial(rewrite_at, arguments.file, None))
    return 0
