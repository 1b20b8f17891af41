"""Finds and imports the user's app."""

import importlib
import os
import sys
import traceback
from pathlib import Path

from retinue._app import Retinue
from retinue._engine.project import find_project
from retinue_registry.common.errors import RetinueError


def load_app() -> Retinue:
    """Import and return the app named by RETINUE_APP, or else by pyproject.toml. Default to an app with no tools."""
    if named := os.environ.get("RETINUE_APP"):
        return _import_app(named, Path.cwd(), "RETINUE_APP")
    project = find_project()
    return _import_app(project.app, project.root, "[tool.retinue] app") if project.app else Retinue()


def _import_app(named: str, folder: Path, setting: str) -> Retinue:
    def refusal(problem: str) -> RetinueError:
        return RetinueError("app_import_failed", f"Cannot load the app '{named}': {problem}")

    target, colon, attribute = named.strip().rpartition(":")
    if not colon or not attribute.isidentifier():
        target, attribute = named.strip(), "app"
    if target.endswith(".py"):
        if not (file := folder / target).is_file():
            raise refusal(f"there is no file {file}. Check {setting}.")
        folder, target = file.parent, file.stem

    sys.path.insert(0, str(folder))
    try:
        module = importlib.import_module(target)
    except (Exception, SystemExit) as error:
        raise refusal(
            f"{_error_location(error)}{type(error).__name__}: {error}. Fix that, or check {setting}."
        ) from error
    if not isinstance(app := getattr(module, attribute, None), Retinue):
        raise refusal(f"{module.__file__} has no `{attribute} = Retinue()`. Add one, or check {setting}.")
    return app


def _error_location(error: BaseException) -> str:
    """Return "file:line: " for the innermost module-level line of a traceback, which is usually the user's code."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}: "
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    return f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
