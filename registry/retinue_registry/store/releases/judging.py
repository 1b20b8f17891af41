"""Judging a rollout: counting its trees as they end, and then stopping it or moving it to its next step.

Only the trees that are marked as changed are read.
"""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Literal

from sqlmodel import Session, col, select

from retinue_registry.common.system import now
from retinue_registry.records.releases import Checkpoint
from retinue_registry.records.runs import DEADLINE_PASSED, RunStatus
from retinue_registry.store.releases import rollouts
from retinue_registry.store.releases.evidence import Tally
from retinue_registry.store.sql.tables import RolloutRow, RunRow, SampleRow, ScoreRow, TreeRow

NextAction = Literal["judge_again", "release", "wait"]

_BATCH_SIZE = 50  # A batch is small because its samples are locked, which blocks their trees from ending a run.
_LOWEST_GOOD_SCORE = 0.5
_MAX_CHECKPOINTS = 200


def judge(session: Session, label: str) -> NextAction:
    """Add a batch of new run results to the counts of the label's running rollout, and act on the counts.

    The rollout is stopped if the label does worse than the current versions, or moves to its next percent if that is
    due. Returns "judge_again" if more results may be waiting, "release" if the last percent has passed, and otherwise
    "wait".
    """
    if (row := rollouts.lock_running(session, label)) is None:
        return "wait"
    changed = select(SampleRow).where(SampleRow.rollout_id == row.id, col(SampleRow.changed_at).is_not(None))
    batch = session.exec(
        changed.order_by(col(SampleRow.changed_at)).limit(_BATCH_SIZE).with_for_update(skip_locked=True)
    ).all()
    tally = Tally(**{name: [*figures] for name, figures in row.tally.items()})
    for sample in batch:
        if not tally.is_label_worse:
            _count_sample(session, row, tally, sample)
    if batch:
        _save_tally(row, tally)
    if tally.is_label_worse:
        (units, label_units), (bad, label_bad) = tally.units, tally.bad
        reason = (
            f"The label is worse: {label_bad:,} of its {label_units:,} units were bad, against {bad:,} of {units:,}."
        )
        rollouts.stop_automatically(session, row, reason)
        return "wait"
    return "judge_again" if len(batch) == _BATCH_SIZE else _advance_if_due(session, row)


def _count_sample(session: Session, rollout: RolloutRow, tally: Tally, sample: SampleRow) -> None:
    """Add one tree's result and cost to the rollout's tally, and clear `changed_at` on the tree's `sample` row.

    The sample also gets the tree's cost and duration. The tree counts only if its root has ended and it ran one of the
    label's agents without a pinned version.
    """
    sample.changed_at = None
    root, tree = session.get(RunRow, sample.root_id), session.get(TreeRow, sample.root_id)
    covered = select(RunRow.pinned, RunRow.status, RunRow.error_code).where(RunRow.root_id == sample.root_id)
    endings = session.exec(covered.where(col(RunRow.name).in_(rollout.versions)).distinct()).all()
    # If every run of the label's agents was pinned to a version, the tree's side made no difference.
    if not (root and root.ended_at and tree and any(not pinned for pinned, *_ in endings)):
        return
    of_unit = select(SampleRow.on_label, SampleRow.is_bad).where(SampleRow.unit == sample.unit)
    counted = session.exec(
        of_unit.where(SampleRow.rollout_id == rollout.id, col(SampleRow.counted_at).is_not(None)).distinct()
    ).all()
    sample.is_bad = sample.is_bad or any(_is_bad(*one[1:]) for one in endings) or _has_low_score(session, root.id)
    _update_tally(tally, sample, counted)
    tally.cost[sample.on_label] += tree.cost - sample.cost
    sample.cost, sample.seconds = tree.cost, (root.ended_at - root.created_at).total_seconds()
    sample.counted_at = sample.counted_at or now()


def _update_tally(tally: Tally, sample: SampleRow, counted: Sequence[tuple[bool, bool]]) -> None:
    """Count the sample's unit (its conversation, user or root) in the tally, and as bad too if the sample is bad.

    Each is counted at most once for each side of the rollout: the label, or the current versions. `counted` has a pair
    `(on_label, is_bad)` for the unit's trees that were counted earlier.
    """
    on_this_side = [is_bad for on_label, is_bad in counted if on_label == sample.on_label]
    if sample.is_bad and not any(is_bad for _, is_bad in counted):
        tally.add_bad(sample.on_label, sample.percent / 100)
    elif sample.is_bad and not any(on_this_side):
        # The unit was already bad on the other side. That adds no evidence: a unit that never moved is bad only once.
        tally.bad[sample.on_label] += 1
    if not counted or not (on_this_side or sample.on_label):
        tally.add_unit(sample.on_label, sample.percent / 100)
    elif not on_this_side:
        tally.add_moved_unit()


def _is_bad(status: str, error_code: str | None) -> bool:
    """Return whether a rollout counts a run that ended this way as bad: it failed, timed out or passed a deadline."""
    return status in (RunStatus.FAILED, RunStatus.TIMED_OUT) or error_code == DEADLINE_PASSED.code


def _has_low_score(session: Session, root_id: str) -> bool:
    low = select(ScoreRow.name).where(ScoreRow.root_id == root_id, ScoreRow.value < _LOWEST_GOOD_SCORE)
    return session.exec(low.limit(1)).first() is not None


def _save_tally(row: RolloutRow, tally: Tally) -> None:
    """Store the tally in the rollout's row, and append its counts to the row's history of checkpoints.

    If the history is full, every second checkpoint is dropped first.
    """
    current, label = zip(tally.units, tally.bad, strict=True)
    earlier = row.checkpoints
    if len(earlier) >= _MAX_CHECKPOINTS:
        earlier = earlier[::2]
    row.tally, row.checkpoints = asdict(tally), [*earlier, Checkpoint(time=now(), current=current, label=label)]


def has_passed_step(row: RolloutRow) -> bool:
    """Return whether a stepped rollout has spent the time `hold` at its current percent, with enough traffic.

    Enough is `min_runs` units (conversations, users or root runs) on the label. A fixed-percent rollout never passes.
    """
    has_enough = _counts_in_step(row, "units")[True] >= row.plan.min_runs
    return bool(row.plan.steps and has_enough and now() >= row.step_started_at + row.plan.hold)


def _counts_in_step(row: RolloutRow, figure: str) -> list[int]:
    """Return how much the count `figure` ("units" or "bad") has grown since the rollout reached its current percent.

    The result is `[for the current versions, for the label]`.
    """
    return [count - before for count, before in zip(row.tally[figure], row.tally_before_step[figure], strict=True)]


def _advance_if_due(session: Session, row: RolloutRow) -> NextAction:
    """Move the rollout to its next percent if it has had enough time and traffic at the current percent.

    Return "release" if the last percent has passed, and otherwise "wait". The rollout is stopped instead if most of the
    label's units (conversations, users or root runs) were bad and the current versions had none to compare.
    """
    if not has_passed_step(row):
        return "wait"
    (compared_with, units), bad = _counts_in_step(row, "units"), _counts_in_step(row, "bad")[True]
    # The statistical test needs both sides, so it finds nothing at 100%, or if only the label has the agent.
    if not compared_with and 2 * bad > units:
        reason = f"{bad:,} of the label's {units:,} units were bad in this step, with no current ones to compare."
        rollouts.stop_automatically(session, row, reason)
        return "wait"
    if later := [percent for percent in row.plan.steps if percent > row.percent]:
        rollouts.move_to(session, row, later[0], f"The step at {row.percent:g}% has passed.")
        return "wait"
    return "release"
