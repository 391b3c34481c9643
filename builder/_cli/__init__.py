"""The `onnxwright` command.

Each public module here is the subcommand of its name. Its docstring is the help, `configure(parser)` adds its
arguments, and `run(arguments)` gives its exit status. It prints through `_terminal`, and leaves failures to `main`.
"""

import argparse
import warnings
from collections.abc import Sequence
from importlib import import_module, metadata
from pkgutil import iter_modules
from typing import NoReturn

from builder._cli._terminal import FAULTY, UNREADABLE, complain, printable, say
from builder._util import errors
from verify import ModelFileError, VerifyError

_REFUSALS: tuple[type[Exception], ...] = (VerifyError, *(v for v in vars(errors).values() if isinstance(v, type)))
_INTERRUPTED = 130  # as shells report Ctrl-C


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = _parser().parse_args(argv)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
            return int(arguments.run(arguments))
    except (ModelFileError, OSError) as error:
        complain(str(error))
        return UNREADABLE
    except _REFUSALS as error:
        complain(str(error))
        return FAULTY
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        complain(f"stopped by {error!r:.300}. If the machine has memory to spare, this is a bug. Please report it.")
        return UNREADABLE
    finally:
        say(end="")  # argparse leaves its help in the buffer, for a pipe that may be closed


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="onnxwright", description="Check and transform ONNX models.")
    parser.add_argument("--version", action="version", version=f"onnxwright {metadata.version('onnxwright')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in (module.name for module in iter_modules(__path__) if not module.name.startswith("_")):
        command = import_module(f"{__name__}.{name}")
        about = command.__doc__ or ""
        subparser = commands.add_parser(name, help=about.partition("\n")[0], description=about)
        subparser.set_defaults(run=command.run)
        command.configure(subparser)
    return parser
