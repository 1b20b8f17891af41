"""Options that several commands take."""

from typing import Annotated, Any

import typer

from retinue_registry.common.system import current_user
from retinue_registry.records.approvals import Actor
from retinue_registry.records.runs import RunStatus

Flags = dict[str, Any]
"""The values of a group of flags, by the name of the request's field that each one fills."""

After = Annotated[str | None, typer.Option(metavar="ID", help="The last id of the previous page.")]
By = Annotated[str | None, typer.Option(metavar="NAME", help="Who acts. Defaults to your user name.")]
Groups = Annotated[list[str] | None, typer.Option("--group", metavar="GROUP", help="One of their groups. Repeatable.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what matches.")]
OnlyTenant = Annotated[str | None, typer.Option(metavar="NAME", help="Only this tenant's.")]
Since = Annotated[str | None, typer.Option(metavar="AGE|DATE", help="From then on: such as 2h, or a UTC date.")]
Before = Annotated[str | None, typer.Option(metavar="AGE|DATE", help="Up to then.")]


def actor(by: str | None, groups: list[str] | None) -> Actor:
    return Actor(name=current_user() if by is None else by, groups=tuple(groups or ()))


def run_filters(
    *,
    name: Annotated[str | None, typer.Option(help="Only this agent's or flow's.")] = None,
    version: Annotated[int | None, typer.Option(metavar="N", help="Only those on this version.")] = None,
    label: Annotated[str | None, typer.Option(help="Only those that use this label.")] = None,
    status: Annotated[RunStatus | None, typer.Option(case_sensitive=False)] = None,
    error: Annotated[str | None, typer.Option(metavar="CODE", help="Only those that ended with this error.")] = None,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="Only this user's.")] = None,
    tenant: OnlyTenant = None,
    conversation: Annotated[str | None, typer.Option(metavar="ID", help="Only this conversation's.")] = None,
    since: Since = None,
    before: Before = None,
    callees: Annotated[bool, typer.Option("--callees", help="Also the runs that other runs called.")] = False,
    unresumed: Annotated[bool, typer.Option("--unresumed", help="Only those that were not resumed.")] = False,
    trials: Annotated[bool, typer.Option("--trials", help="Also trials.")] = False,
) -> None:
    """The fields of `RunFilter`."""
