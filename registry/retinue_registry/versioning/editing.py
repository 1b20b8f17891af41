"""Editing one definition: what an edit starts from, what it would do, and saving it unless another came first."""

import asyncio
from dataclasses import dataclass

from retinue_registry.common import agent_lists
from retinue_registry.common.errors import CompilationError, Finding, RetinueError
from retinue_registry.definitions.flows import Definition
from retinue_registry.files.loading import LoadedDefinition
from retinue_registry.files.rendering import unified_diff
from retinue_registry.records.releases import Label
from retinue_registry.sources import DATABASE, AgentVersion, Catalog
from retinue_registry.store.releases import labels
from retinue_registry.versioning.call_graph import Caller, CallGraph
from retinue_registry.versioning.changing import ApplyRequest, save_all
from retinue_registry.versioning.drafts import Draft
from retinue_registry.versioning.registry import Registry, preview_of
from retinue_registry.versioning.saving import SavedAgent


@dataclass(frozen=True)
class Seen:
    """The versions of one definition that its editor has seen. 0 stands for no version."""

    current: int
    labelled: int = 0
    """The version in the label that the edit is saved under."""

    @property
    def replaced(self) -> int:
        """The version whose place the edit takes."""
        return self.labelled or self.current


@dataclass(frozen=True)
class OtherSave:
    """A change that somebody made after the editor had seen the definition."""

    label: str | None
    """The label that changed, or `None` if the current version did."""
    version: AgentVersion | None
    """The version that is there now, or `None` if it was removed."""
    diff: str


class EditConflict(RetinueError):
    """An edit was not saved, because of `others`. An editor who has read them can save with `latest`."""

    def __init__(self, name: str, others: list[OtherSave], latest: Seen) -> None:
        super().__init__(
            "version_conflict", f"Nothing was saved, because '{name}' has a change that you have not seen."
        )
        self.others, self.latest = others, latest


@dataclass(frozen=True)
class EditPreview:
    """What saving an edit would do."""

    diff: str
    """The difference from the version whose place the edit takes. It is empty if the edit changes nothing."""
    diff_from_current: str = ""
    """Set only if the edit takes the place of a label's version."""
    callers: tuple[Caller, ...] = ()
    warnings: tuple[Finding, ...] = ()
    also_in_label: tuple[str, ...] = ()
    fingerprint: str = ""
    """The fingerprint of a `Confirmation` that lets `save_edit` make exactly this change."""


async def labels_holding(registry: Registry, name: str) -> list[Label]:
    """Return the labels that have a version of this definition which is not released."""
    everything = await registry.database.read(labels.page, None, None)
    return [label for label in everything if label.status != "released" and name in label.versions]


async def start_edit(registry: Registry, name: str, label: str | None) -> tuple[AgentVersion, Seen]:
    """Return the version to edit, which is the label's if it has one, and what its editor has thereby seen."""
    holder = next((one for one in await labels_holding(registry, name) if one.name == label), None)
    agent = await registry.resolve(name, holder.versions if holder else None)
    # A label's version lacks whatever became current after it was saved, so its editor has not seen that.
    return agent, Seen(holder.based_on[name], holder.versions[name]) if holder else Seen(agent.version or 0)


async def preview_edit(registry: Registry, edited: LoadedDefinition, request: ApplyRequest, seen: Seen) -> EditPreview:
    """Return what `save_edit` would do, or raise the error that it would."""
    definition, draft = edited.definition, await registry.skipping_failures([]).draft()
    name = definition.name
    await _require_unchanged(draft, name, request.label, seen)
    current, replaced = draft.snapshot.current(name), await draft.find(name, seen.replaced)
    if replaced and replaced.definition == definition:
        return EditPreview("")
    planned = await preview_of(registry, lambda asking: save_edit(asking, edited, request, seen, None))
    await draft.hold(held := _versions_in(draft, request.label))
    catalog = Catalog([draft, *registry.skipping_failures([]).read_only])
    return EditPreview(
        diff=await _diff(replaced, definition),
        diff_from_current=await _diff(current, definition) if seen.labelled else "",
        callers=tuple((await CallGraph.of(catalog)).callers(name)),
        warnings=tuple(planned.warnings),
        also_in_label=tuple(sorted(held.keys() - {name})),
        fingerprint=planned.fingerprint,
    )


async def save_edit(
    registry: Registry, edited: LoadedDefinition, request: ApplyRequest, seen: Seen, author: str | None
) -> SavedAgent:
    """Save the definition, under the request's label if it has one. The label keeps its other definitions.

    Raises `EditConflict` unless the current version and the label's version are the ones in `seen`.
    """

    async def precondition(draft: Draft) -> None:
        await _require_unchanged(draft, edited.definition.name, request.label, seen)

    try:
        [saved] = await save_all(registry, [edited], request, author, False, precondition)
    except RetinueError as error:
        if error.code != "rollout_conflict":
            raise
        raise CompilationError([Finding(error.code, error.message, "label")]) from None
    return saved


async def _require_unchanged(draft: Draft, name: str, label: str | None, seen: Seen) -> None:
    agent_lists.check_change(name)
    latest = Seen(draft.snapshot.current_number(name), _versions_in(draft, label).get(name, 0))
    changes = [(None, seen.current, latest.current)] if latest.current != seen.current else []
    changes_of_label = [(label, seen.replaced, latest.labelled)] if latest.labelled != seen.labelled else []
    others = []
    for where, old, new in [*changes, *changes_of_label]:
        before, after = await draft.find(name, old), await draft.find(name, new)
        others.append(OtherSave(where, after, await _diff(before, after.definition) if after else ""))
    if others:
        raise EditConflict(name, others, latest)


def _versions_in(draft: Draft, label: str | None) -> dict[str, int]:
    """Return the versions that a save under this label would keep, if the caller may read the label."""
    row = draft.snapshot.labels.get(label or "")
    return row.versions if row and row.status != "released" and labels.may_read(row) else {}


async def _diff(before: AgentVersion | None, after: Definition) -> str:
    return await asyncio.to_thread(unified_diff, before, AgentVersion(definition=after, source=DATABASE))
