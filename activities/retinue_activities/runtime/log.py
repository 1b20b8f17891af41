"""The logger that all of Retinue writes to."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("retinue")


@contextmanager
def logging_failure(task: str) -> Iterator[None]:
    """Log and suppress any exception from the block, so that a worker's background loop survives an outage."""
    try:
        yield
    except Exception as error:
        logger.warning("%s failed, and will be repeated: %s", task, error)
