"""Reading what a fork takes over from its original run."""

from sqlmodel import Session

from retinue_activities.transcripts import transcript
from retinue_activities.trials import recording
from retinue_registry.records.trials import Recording
from retinue_registry.store.runs import runs
from retinue_registry.store.tree import run_state


def read_original(
    session: Session, run_id: str, turn: int, live: bool, actor: str
) -> tuple[runs.NewRoot, Recording | None]:
    """Return a new root with the run's settings and, unless the fork is live, the recording of its tool calls."""
    run = (state := run_state.read(session, run_id)).run
    transcript.find_turn(session, run, turn)  # This raises if the run has no such turn.
    recorded = None if live else recording.recording_of(session, run, turn)
    return runs.NewRoot.from_run(session, run, state.tree, actor), recorded
