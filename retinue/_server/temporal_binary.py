"""Finding Temporal's CLI, which holds the development server, or installing it from conda-forge."""

import shutil
from pathlib import Path

from filelock import AsyncFileLock
from platformdirs import user_cache_path

from retinue_activities.runtime.log import logger
from retinue_registry.common.errors import RetinueError

_VERSION = "1.7"


async def temporal_binary() -> str:
    """Return the path of Temporal's CLI. If it is not on PATH, install it into the user's cache once."""
    if on_path := shutil.which("temporal"):
        return on_path
    prefix = user_cache_path("retinue") / f"temporal-{_VERSION}"
    complete = prefix / "complete"
    try:
        prefix.mkdir(parents=True, exist_ok=True)
        async with AsyncFileLock(prefix / "install.lock"):
            if not complete.exists():
                await _install(prefix / "files")
                complete.touch()
        return str(next(prefix.glob("files/**/bin/temporal*")))
    except Exception as error:
        message = (
            f"Cannot install Temporal's CLI into {prefix}: {error}. "
            "Check the network, or put `temporal` on PATH yourself."
        )
        raise RetinueError("temporal_unavailable", message) from error


async def _install(target: Path) -> None:
    from rattler import VirtualPackage, install, solve

    logger.warning("Installing Temporal's CLI from conda-forge. This happens once.")
    packages = await solve(["conda-forge"], [f"temporalio-cli={_VERSION}"], virtual_packages=VirtualPackage.detect())
    await install(packages, target_prefix=target, show_progress=False)
