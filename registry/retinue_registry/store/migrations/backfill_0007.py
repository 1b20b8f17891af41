"""Makes the records of the tool calls that releases 0.1.0 and 0.2.0 stored, a batch at a time.

Those releases kept only a call's claims and result. Its tool and arguments are read from the model's response or the
flow's step that made it. Whether its tool was `read_only` was not stored, so every old call counts as a write.
"""

import functools
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from sqlmodel import UTCDateTime

from retinue_registry.common import json_values
from retinue_registry.common.names import shown_tool_name, tool_name_for_model
from retinue_registry.records.calls import call_id_of
from retinue_registry.store.sql.columns import Content

_BATCH = 200
_EDIT_PREFACE = re.compile(r"A person changed the arguments to \{.*?\}\. With those: ", re.DOTALL)
_SUPERSEDED_SUFFIX = re.compile(r" (edit|approval-[0-9a-f]+)$")
_ENDS_AT_A_CALL = ("sub_agent_approval_refused", "child_deadline_exceeded", "wait_timeout_exceeded", "run_cancelled")
_REFUSALS = ("denied", "not_approved", "invalid_arguments", "run_budget_exceeded")


def _table(name: str, plain: str, content: str = "", times: str = "", flags: str = "") -> sa.TableClause:
    kinds: list[tuple[str, Any]] = [(plain, None), (content, Content()), (times, UTCDateTime()), (flags, sa.Boolean())]
    return sa.table(f"retinue_{name}", *(sa.column(one, kind) for names, kind in kinds for one in names.split()))


_RUNS = _table(
    "runs",
    "id root_id parent_id call_key step_key resumes kind name version tenant user_digest definition_digest "
    "error_code turn",
    times="created_at ended_at",
    flags="is_trial",
)
_CALLS = _table(
    "tool_calls",
    "key id root_id run_id step_key agent version tenant user_digest tool approval_id starts status standing",
    "proposed_args edited_args args result result_for_model failure",
    "created_at started_at ended_at rejected_at",
    "is_trial is_json",
)
_APPROVALS = _table("approvals", "id root_id call_key call_id tool status", "args decision", "created_at decided_at")
_MESSAGES = _table("messages", "id", "body", flags="is_response")
_STEPS = _table("steps", "run_id key name kind status attempts child_id", "input")
_TEXTS = _table("texts", "ref", "text")
_DEFINITIONS = _table("definition_copies", "digest", "definition")
_REQUESTS = _table("requests", "run_id offer_digest")
_OFFERS = _table("offers", "digest", "offer")
_TREES = _table("trees", "root_id resumed_as")


@dataclass(frozen=True)
class _Made:
    """A call as a response or a step shows it."""

    key: str
    run: Any
    tool: str | None
    """The tool's registered name, or `None` if the model called an agent or a name that cannot be traced."""
    args: Any
    """The arguments as JSON text, or as a reference to a stored text."""
    time: datetime
    """The earliest time at which the call can have been made."""
    step_key: str | None = None


def make_records(connection: sa.Connection) -> None:
    backfill = _Backfill(connection)
    responses = sa.select(_MESSAGES.c.id, _MESSAGES.c.body).where(_MESSAGES.c.is_response)
    for page in _pages(connection, responses, _MESSAGES.c.id):
        backfill.store(list(backfill.calls_of_responses(page)))
    tool_steps = sa.select(_STEPS).where(_STEPS.c.kind == "tool", _STEPS.c.attempts > 0)
    for page in _pages(connection, tool_steps, _STEPS.c.run_id, _STEPS.c.key):
        backfill.store(list(backfill.calls_of_steps(page)))
    about_calls = sa.select(_APPROVALS.c.id, _APPROVALS.c.call_key).where(_APPROVALS.c.tool.is_not(None))
    for page in _pages(connection, about_calls, _APPROVALS.c.id):
        links = [{"approval": one.id, "call_id": call_id_of(_SUPERSEDED_SUFFIX.sub("", one.call_key))} for one in page]
        connection.execute(sa.update(_APPROVALS).where(_APPROVALS.c.id == sa.bindparam("approval")), links)


def _pages(connection: sa.Connection, query: Any, *key: Any) -> Iterator[Sequence[Any]]:
    rest = query = query.order_by(*key).limit(_BATCH)
    while rows := connection.execute(rest).all():
        yield rows
        rest = query.where(sa.tuple_(*key) > tuple(rows[-1]._mapping[column.name] for column in key))


class _Backfill:
    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        self._definition = functools.lru_cache(100)(self._load_definition)
        self._offered = functools.lru_cache(100)(self._load_offered)
        self._offer = functools.lru_cache(100)(self._load_offer)
        self._resumed_as = functools.lru_cache(1000)(self._load_resumed_as)
        self._successor_ids = functools.lru_cache(20)(self._load_successor_ids)
        self._is_run_kept = functools.lru_cache(1000)(self._load_is_run_kept)

    def calls_of_responses(self, responses: Sequence[Any]) -> Iterator[_Made]:
        runs = self._by(_RUNS.c.id, [one.id.rpartition("#")[0] for one in responses])
        for response in responses:
            run_id, _, turn = response.id.rpartition("#")
            parts = [part for part in response.body["parts"] if part["part_kind"] == "tool-call"]
            for index, part in enumerate(parts if run_id in runs and turn.isdecimal() else []):
                run, given = runs[run_id], part["args"]
                args = given.strip() or "{}" if isinstance(given, str) else json.dumps(given or {})
                time = max(run.created_at, datetime.fromisoformat(response.body["timestamp"]))
                yield _Made(f"{response.id}.{index}", run, self._registered_name(run, part["tool_name"]), args, time)

    def calls_of_steps(self, steps: Sequence[Any]) -> Iterator[_Made]:
        runs = self._by(_RUNS.c.id, [step.run_id for step in steps])
        for step in (step for step in steps if step.run_id in runs and step.input is not None):
            run = runs[step.run_id]
            if tool := _tool_of_step(self._definition(run.definition_digest)["steps"], step.name):
                for attempt in range(1, step.attempts + 1):
                    key = _step_call_key(run.id, step.key, attempt)
                    yield _Made(key, run, tool, step.input, run.created_at, step.key)

    def store(self, calls: Sequence[_Made]) -> None:
        """Complete the rows of these calls. A call that only asked for approval had no row, and gets one."""
        for batch in (calls[start : start + _BATCH] for start in range(0, len(calls), _BATCH)):
            keys = [call.key for call in batch]
            rows = self._by(_CALLS.c.key, keys)
            asked = self._by(_APPROVALS.c.call_key, [*keys, *(f"{key} edit" for key in keys)], _APPROVALS.c.created_at)
            changed, added = list[Any](), list[Any]()
            for call in batch:
                row, approval, superseded = rows.get(call.key), asked.get(call.key), asked.get(f"{call.key} edit")
                # A call finds its approval only through its record, so every call that asked must get one.
                if approval or superseded or (call.tool and (row or _ended_its_run(call))):
                    record = self._record(call, row, approval, superseded)
                    if row:
                        changed.append(record | {"old_key": call.key})
                    else:
                        added.append(record | {"key": call.key, "starts": 0})
            for statement, values in [
                (sa.update(_CALLS).where(_CALLS.c.key == sa.bindparam("old_key")), changed),
                (sa.insert(_CALLS), added),
            ]:
                if values:
                    self._connection.execute(statement, values)

    def _record(self, call: _Made, row: Any, approval: Any, superseded: Any) -> dict[str, Any]:
        asked, started_at = approval or superseded, row.started_at if row else None
        runs, root_id = self._runs_that_may_make(call), (row or asked or call.run).root_id
        run = next((one for one in runs if one.root_id == root_id), call.run)  # A resume may have taken the call over.
        edits = (one.decision.get("args") for one in (approval, superseded) if one and one.decision)
        edited = next((edit for edit in edits if edit is not None), None)
        result = self._text(row.result) if row else None
        status = _status(row, result, approval, has_ended=runs[-1].ended_at is not None)
        created_at = min(filter(None, [started_at, approval and approval.created_at]), default=call.time)
        if approval:
            args: Any = json.dumps(approval.args if edited is None else edited)
        else:
            args = call.args if started_at else None
        record = {
            "id": call_id_of(call.key),
            "root_id": root_id,
            "run_id": run.id,
            "step_key": call.step_key,
            "agent": run.name,
            "version": run.version,
            "tenant": run.tenant,
            "user_digest": run.user_digest,
            "is_trial": run.is_trial,
            "created_at": created_at,
            "tool": asked.tool if asked else call.tool,
            "proposed_args": call.args,
            "edited_args": edited,
            "args": args,
            "approval_id": approval and approval.id,
            "rejected_at": approval.decided_at if approval and approval.status == "rejected" else None,
            "status": status,
            "ended_at": None if status in ("waiting", "running", None) else started_at or created_at,
            "result": row and row.result,
            "is_json": bool(row and row.is_json),
            "result_for_model": None,
            "failure": (row and row.failure) or (_failure_without_result(status, approval) if result is None else None),
            "standing": None if self._is_kept(run, call.step_key) else "replaced",
        }
        if edited is not None and result and (preface := _EDIT_PREFACE.match(result)):
            own = result[preface.end() :]
            record |= {"result": own, "is_json": _is_json_container(own), "result_for_model": row.result}
        return record

    def _runs_that_may_make(self, call: _Made) -> list[Any]:
        """Return the run that proposed the call and, if that is an agent's run, the later runs that continue it."""
        runs = [call.run]
        while call.step_key is None and (later := self._successor(runs[-1])):
            runs.append(later)
        return runs

    def _is_kept(self, run: Any, step_key: str | None, child: Any = None) -> bool:
        """Return whether the tree's latest resume still counts on what a run did, or on what its step `step_key` did.

        `child` is the run that the step started, if it is no tool step.
        """
        if (later := self._successor(run)) is None:
            return self._is_run_kept(run.id)
        # A sub-flow copies its rows when it starts, and a retry within one tree keeps all that was done before it.
        if step_key and later.root_id != run.root_id and self._first(_STEPS, _STEPS.c.run_id == later.id):
            step = self._first(_STEPS, _STEPS.c.run_id == later.id, _STEPS.c.key == step_key)
            if step is None or not (self._keeps_child(step, child) if child else self._keeps_calls(step)):
                return False
        return self._is_kept(later, step_key, child)

    def _keeps_child(self, step: Any, child: Any) -> bool:
        """Return whether a resume's row of a step still stands for the attempts that `child` was one of."""
        latest = self._first(_RUNS, _RUNS.c.id == step.child_id)
        return bool(latest and latest.parent_id == child.parent_id)

    def _keeps_calls(self, step: Any) -> bool:
        """Return whether a resume's row of a tool step is a copy, with which the resume has made no call of its own."""
        key = _step_call_key(step.run_id, step.key, step.attempts)
        has_called = self._first(_CALLS, _CALLS.c.key == key) or self._first(_APPROVALS, _APPROVALS.c.call_key == key)
        return bool(step.attempts and step.status != "running" and not has_called)

    def _load_is_run_kept(self, run_id: str) -> bool:
        """Return whether a run that no resume has continued is still part of its tree's latest resume."""
        run = self._first(_RUNS, _RUNS.c.id == run_id)
        if run.parent_id is None or not self._resumed_as(run.root_id):
            return True
        if self._first(_RUNS, _RUNS.c.call_key == run.call_key, _RUNS.c.created_at > run.created_at):
            return False
        parent = self._first(_RUNS, _RUNS.c.id == run.parent_id)
        return parent is None or self._is_kept(parent, run.step_key, run)

    def _successor(self, run: Any) -> Any:
        """Return the run that continued this run, or `None`. Only a sub-flow can be continued in its own tree."""
        root_id = run.root_id if run.parent_id and run.kind == "flow" else self._resumed_as(run.root_id)
        while root_id:
            if later_id := self._successor_ids(root_id).get(run.id):
                return self._first(_RUNS, _RUNS.c.id == later_id)
            root_id = self._resumed_as(root_id)
        return None

    def _load_successor_ids(self, root_id: str) -> dict[str, str]:
        """Map the id of each run that a run of this tree continues to the id of that later run."""
        continuing = sa.select(_RUNS.c.resumes, _RUNS.c.id).where(_RUNS.c.resumes.is_not(None))
        return {one.resumes: one.id for one in self._connection.execute(continuing.where(_RUNS.c.root_id == root_id))}

    def _load_resumed_as(self, root_id: str) -> str | None:
        tree = self._first(_TREES, _TREES.c.root_id == root_id)
        return tree.resumed_as if tree else None

    def _registered_name(self, run: Any, called: str) -> str | None:
        """Return the name of the agent's tool that a model called, or `None` if it called an agent or no known tool."""
        names: Sequence[str] = self._definition(run.definition_digest).get("tools", ())
        if named := [name for name in names if called in (shown_tool_name(name), tool_name_for_model(name))]:
            return named[0]
        servers = [name[:-2] for name in names if name.endswith(".*")]
        return mcp_tool_behind(called, servers, self._offered(run.id)) if servers else None

    def _load_offered(self, run_id: str) -> dict[str, str | None]:
        """Map each name that a run's model was offered to the MCP tool behind it, or to `None` for any other tool."""
        digests = self._connection.scalars(sa.select(_REQUESTS.c.offer_digest).where(_REQUESTS.c.run_id == run_id))
        return {name: tool for digest in set(digests) for name, tool in self._offer(digest).items()}

    def _load_offer(self, digest: str) -> dict[str, str | None]:
        return {one["name"]: one.get("mcp") for one in self._first(_OFFERS, _OFFERS.c.digest == digest).offer["tools"]}

    def _load_definition(self, digest: str) -> Any:
        return self._first(_DEFINITIONS, _DEFINITIONS.c.digest == digest).definition

    def _text(self, text: Any) -> str | None:
        """Return a short text as it is, and load a stored text from its reference."""
        if not isinstance(text, dict):
            return None if text is None else str(text)
        stored = self._first(_TEXTS, _TEXTS.c.ref == text["ref"])  # An interrupted prune may have removed it.
        return str(stored.text if stored else text["preview"])

    def _by(self, column: Any, values: Sequence[str], *order: Any) -> dict[str, Any]:
        """Return the rows whose `column` has one of the values, by that value. Of several rows, the last one counts."""
        rows = self._connection.execute(sa.select(column.table).where(column.in_(set(values))).order_by(*order))
        return {row._mapping[column.name]: row for row in rows}

    def _first(self, table: sa.TableClause, *conditions: Any) -> Any:
        return self._connection.execute(sa.select(table).where(*conditions).limit(1)).first()


def _status(row: Any, result: str | None, approval: Any, has_ended: bool) -> str | None:
    if result is None:
        if row and row.starts:
            return "unknown" if has_ended else "running"
        is_waiting = approval and approval.status in ("pending", "approved") and not has_ended
        return "waiting" if is_waiting else "refused" if approval or has_ended else None
    code = row.failure and row.failure["code"]
    if code in (None, "result_too_large", "result_unreadable"):
        return "completed"
    if code in ("timed_out", "interrupted") or "it may have had its effect" in result or "An earlier attempt" in result:
        return "unknown"
    return "refused" if code in _REFUSALS or not row.starts or "' did not run. " in result else "failed"


def _failure_without_result(status: str | None, approval: Any) -> dict[str, str] | None:
    if status == "unknown":
        message = "The run ended before the tool returned. Its outcome is unknown: it may have had its effect."
        return {"code": "interrupted", "message": message}
    if status == "refused" and approval and approval.status not in ("pending", "approved"):
        message = f"The call to '{approval.tool}' did not run. The request is {approval.status}."
        return {"code": "not_approved", "message": message}
    if status == "refused":
        return {"code": "interrupted", "message": "The run ended before the call started, so it did not run."}
    return None


def _ended_its_run(call: _Made) -> bool:
    """Return whether the call's run was stopped in the call's turn. A call that had not started then has no row."""
    run = call.run
    return bool(run.error_code in _ENDS_AT_A_CALL and call.key.startswith(f"{run.id}#{run.turn}."))


def _tool_of_step(steps: Sequence[Any], name: str) -> str | None:
    for step in steps:
        if step["name"] == name:
            return str(step["tool"]) if step.get("tool") else None
        lists = [step.get(field) or [] for field in ("steps", "parallel", "repeat", "default")]
        for inner in [*lists, *(step.get("cases") or {}).values()]:
            if tool := _tool_of_step(inner, name):
                return tool
    return None


def _step_call_key(run_id: str, step_key: str, attempt: int) -> str:
    return f"{run_id}#{hashlib.sha256(json_values.dumps([step_key]).encode()).hexdigest()[:24]}:{attempt}"


def _is_json_container(text: str) -> bool:
    with suppress(ValueError):
        return isinstance(json_values.loads(text), dict | list)
    return False


def mcp_tool_behind(called: str, servers: Sequence[str], offered: Mapping[str, str | None]) -> str | None:
    """Return the name of the MCP tool that a model called, or `None` if the model made the name up.

    A tool's name is stored in the clear, so a name that is only the model's own text must not pass for one.
    """
    if offered:
        return offered.get(called)
    # Release 0.1.0 did not store what it offered to a model, so the name is split after the server's.
    server = max((one for one in servers if called.startswith(f"{one}_")), key=len, default=None)
    return f"{server}.{called[len(server) + 1 :]}" if server and called == tool_name_for_model(called) else None
