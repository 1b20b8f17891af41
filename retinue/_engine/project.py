"""The user's project: the nearest folder whose pyproject.toml has a `[tool.retinue]` table."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

from retinue_registry.common.errors import RetinueError


@dataclass(frozen=True)
class Project:
    root: Path
    app: str | None = None


def find_project() -> Project:
    """Return the project that contains the working directory.

    If no pyproject.toml there or above has a `[tool.retinue]` table, the working directory itself is the project.
    """
    here = Path.cwd()
    for folder in (here, *here.parents):
        if not (file := folder / "pyproject.toml").is_file():
            continue
        try:
            table = tomllib.loads(file.read_text(encoding="utf-8-sig")).get("tool", {}).get("retinue")
        except (OSError, ValueError) as error:
            raise RetinueError("invalid_setting", f"{file}: {error}. Fix the file, and save it as UTF-8.") from None
        if table is None:
            continue
        if not isinstance(table, dict) or table.keys() - {"app"} or not isinstance(table.get("app", ""), str):
            raise RetinueError("invalid_setting", f'{file}: [tool.retinue] takes only app = "module:attribute".')
        return Project(folder, table.get("app"))
    return Project(here)
