"""The ops with subgraphs. A check here gives whole types, and takes and gives None for an unknown one."""

from collections.abc import Callable

from attrs import evolve

from verify._rules.control.branches import check_if
from verify._rules.control.common import Bodies, Types
from verify._rules.control.loop import check_loop
from verify._rules.control.scan import check_scan, check_sequence_map
from verify._signature import check_dtypes, check_output
from verify._site import Site

CONTROL_CHECKS: dict[str, Callable[[Site, Bodies], Types]] = {
    "If": check_if,
    "Loop": check_loop,
    "Scan": check_scan,
    "SequenceMap": check_sequence_map,
}


def control_types(site: Site, bodies: Bodies) -> Types:
    check_dtypes(site)
    types = [type_ and evolve(type_, contents=None) for type_ in CONTROL_CHECKS[site.op](site, bodies)]
    for index, type_ in enumerate(types):
        if type_:
            check_output(site, index, type_)
    return types
