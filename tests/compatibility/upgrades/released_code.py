"""Runs a script on an earlier release's own code.

Each `releases/VERSION.tar.gz` is `git archive` of that release's four packages. `.ci/check-wheel` uses the archives of
its examples.
"""

import asyncio
import json
import os
import shutil
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

_COMPATIBILITY = Path(__file__).parents[1]


@asynccontextmanager
async def running_on_release(version, folder, script, *arguments):
    """Yield a process that runs the script on the release's code, and writes its errors to `released.log`."""
    shutil.unpack_archive(_COMPATIBILITY / f"releases/{version}.tar.gz", code := folder / "released")
    path = [code, code / "workflows", code / "activities", code / "registry", _COMPATIBILITY.parents[1]]
    with (folder / "released.log").open("w") as log:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", script.__name__, *arguments),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))},
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=log,
            limit=2**24,
        )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def printed_json(process):
    """Return the first line of JSON that the script prints. Temporal's SDK prints its warnings to the same stream."""
    async for line in process.stdout:
        if line.startswith((b"[", b"{")):
            return json.loads(line)
    return pytest.fail(Path("released.log").read_text())
