"""Report what is wrong with ONNX models.

The exit status is 0 if no model has an error, 1 if one has, and 2 if a file cannot be read.
"""

import argparse
import fnmatch
import json
import re
from collections import Counter
from collections.abc import Sequence
from textwrap import indent

from attrs import asdict

import verify
from builder._cli._terminal import FAULTY, UNREADABLE, complain, printable, say
from verify._exports import NEWEST_OPSET, RULES, require_kernels, suggestion


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="a model, binary or in one of onnx's text formats")
    add("--shape", type=_shape, action="append", default=[], metavar="NAME=1,3,32,32", help="pin an input's sizes")
    add("--opset", type=_opset, metavar="N", help="also report what a device lacks that stops at this opset")
    add("--provider", type=_provider, metavar="NAME", help="also report the nodes that this provider has no kernel for")
    add("--ignore", type=_rules, action="extend", default=[], metavar="RULE", help="leave out a rule, or 'conv.*'")
    add("--strict", action="store_true", help="fail on warnings too")
    add("--json", action="store_true", help="print the findings as JSON")


def run(arguments: argparse.Namespace) -> int:
    status, results = 0, []
    for file in arguments.files:
        findings, failure = [], None
        try:
            found = verify.check(
                file, input_shapes=dict(arguments.shape), opset=arguments.opset, provider=arguments.provider
            )
        except ValueError as error:  # the file is unreadable, or lacks an input that --shape names
            failure = str(error) if isinstance(error, verify.ModelFileError) else f"{printable(file)}: {error}"
            complain(failure)
            status = UNREADABLE
        else:
            findings = [finding for finding in found if finding.rule not in arguments.ignore]
            if any(arguments.strict or finding.severity == "error" for finding in findings):
                status = max(status, FAULTY)
            if not arguments.json:
                _print(printable(file), findings, len(found) - len(findings))
        results.append({"file": file, "failure": failure, "findings": list(map(asdict, findings))})
    if arguments.json:
        # JSON leaves DEL as it is, and has no escape like the one that `say` would give it.
        say(json.dumps(results, indent=2).replace("\x7f", "\\u007f"))
    return status


def _print(file: str, findings: Sequence[verify.Finding], ignored: int) -> None:
    for finding in findings:
        say(f"{file}: {finding.severity} at {finding.node} [{finding.rule}]\n{indent(finding.message, '  ')}")
    counts = sorted(Counter(finding.severity for finding in findings).items())
    total = ", ".join(f"{count} {severity}{'s' * (count > 1)}" for severity, count in counts) or "no findings"
    say(f"{file}: {total}" + (f" ({ignored} ignored)" if ignored else ""))


def _shape(text: str) -> tuple[str, list[int | None]]:
    name, _, listed = text.rpartition("=")
    listed = listed.strip("[](), ")
    sizes = [size.strip() for size in re.split("[,x]", listed)] if listed else []
    if not name or not all(re.fullmatch(r"[0-9]{1,18}|\?|-1", size) for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is no shape. Write x=1,3,32,32, with ? for a size left open.")
    return name, [int(size) if size.isdigit() else None for size in sizes]


def _opset(text: str) -> int:
    if text not in map(str, range(1, NEWEST_OPSET + 1)):
        raise argparse.ArgumentTypeError(f"{text!r} is no opset. Choose from 1 to {NEWEST_OPSET}.")
    return int(text)


def _provider(text: str) -> str:
    try:
        require_kernels(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _rules(text: str) -> list[str]:
    rules = []
    for pattern in map(str.strip, text.split(",")):
        if not (matches := fnmatch.filter(RULES, pattern)):
            fix = suggestion(pattern, RULES) or "A finding names its rule in brackets."
            raise argparse.ArgumentTypeError(f"There is no rule {pattern!r}. {fix}")
        rules += matches
    return rules
