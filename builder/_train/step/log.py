"""The log of the slower paths that a step takes."""

import logging

_LOGGER = logging.getLogger("builder.trainer")


def log_slow_path(what: str, why: str) -> None:
    """Logs at INFO, which Python does not show by default, since the step still gives the right result."""
    _LOGGER.info("%s, because %s", what, why)
