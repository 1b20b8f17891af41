"""Says which versions are recalled or rolled back, to the code that runs them.

Every query for a run's row also reads whether the run's version is recalled. So a recall holds for all runs from the
moment that it commits, also for a run that is created at that moment, and the check costs no round trip.
"""

from collections.abc import Iterable, Mapping

from sqlalchemy.orm import class_mapper, column_property
from sqlmodel import Session, col, select

from retinue_registry.common.errors import RetinueError
from retinue_registry.definitions.references import split_reference, versioned_name
from retinue_registry.records.runs import Outcome
from retinue_registry.store.sql.batches import batches
from retinue_registry.store.sql.tables import RunRow, VersionRow

RECALLED = "version_recalled"

_LOADED_AS = "is_version_recalled"
_OF_RUN = (col(VersionRow.name) == RunRow.name) & (col(VersionRow.version) == RunRow.version)
# A scalar subquery looks each version up by its key. PostgreSQL may answer EXISTS with a scan of all versions.
_IS_RECALLED = select(VersionRow.recalled).where(_OF_RUN).correlate_except(VersionRow).scalar_subquery()
class_mapper(RunRow).add_property(_LOADED_AS, column_property(_IS_RECALLED, expire_on_flush=False))


def is_recalled(run: RunRow) -> bool:
    """Return whether the run's version was recalled when the run's row was read. No recall applies to a trial."""
    # A row that this transaction has created lacks the value, and reading the attribute would make a query.
    return not run.is_trial and bool(vars(run).get(_LOADED_AS))


def outcome_of(run: RunRow) -> Outcome:
    """Return the outcome with which a recall ends the run."""
    return Outcome.failed(
        RECALLED, f"The run was stopped, because {versioned_name(run.name, run.version)} was recalled."
    )


def refusal(version: object, fix: str = "Use another version") -> RetinueError:
    """Return the error for an attempt to use a recalled version, which is given as `name@version`."""
    return RetinueError(RECALLED, f"{version} is recalled. {fix}, or lift the recall.")


def without_recalled(session: Session, numbers: Mapping[str, int]) -> dict[str, int]:
    """Return these version numbers by name, apart from the versions that are recalled."""
    recalled = _marked(session, "recalled", numbers)
    return {name: number for name, number in numbers.items() if versioned_name(name, number) not in recalled}


def rolled_back_among(session: Session, references: Iterable[str]) -> set[str]:
    """Return those of the `name@version` references whose versions were rolled back.

    A transaction reads each answer once, because the items of a flow may all ask about the same versions.
    """
    known: dict[str, bool] = session.info.setdefault("rolled_back", {})
    versioned = {one for one in references if split_reference(one)[1]}
    missing = versioned - known.keys()
    found = _marked(session, "rolled_back", {split_reference(one)[0] for one in missing})
    known |= {one: one in found for one in missing}
    return {one for one in versioned if known[one]}


def _marked(session: Session, flag: str, names: Iterable[str]) -> set[str]:
    """Return as `name@version` each version of these names in whose row the column `flag` is set."""
    query = select(VersionRow.name, VersionRow.version).where(getattr(VersionRow, flag))
    rows = (row for batch in batches(names) for row in session.exec(query.where(col(VersionRow.name).in_(batch))))
    return {versioned_name(name, version) for name, version in rows}
