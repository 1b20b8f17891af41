"""Rows in the form in which release 0.1.0 wrote them are converted once, by the upgrade.

The tests in `tests/compatibility/upgrades` check the same on rows that the release's own code writes.
"""

import asyncio
import json
from datetime import timedelta

import pytest
from alembic import command
from cryptography.fernet import Fernet
from sqlalchemy import MetaData, Table, create_engine, insert, update
from sqlmodel import select

from retinue import Retinue
from retinue_registry.common.system import now
from retinue_registry.store.migrations.backfill_0007 import mcp_tool_behind
from retinue_registry.store.sql import digests, engines
from retinue_registry.store.sql.tables import DeliveryRow, ScoreRow
from retinue_registry.store.tree import hook_outbox
from tests.support.dumps import dump
from tests.support.refusals import refused

pytestmark = pytest.mark.database

KEY = Fernet.generate_key().decode()


def refund_schema(**defaults):
    return {"properties": {"order": {"type": "string"}} | {name: {"default": one} for name, one in defaults.items()}}


class OldDatabase:
    """A database with the schema of release 0.1.0."""

    def __init__(self, url, keys):
        self.url, self.keys, self._rows = url, keys, {}

    def add_event(self, id, handled_by=(), attempts=1):
        times = {"time": now(), "due_at": now() - timedelta(seconds=1)}
        fields = {"kind": "run.ended", "run_id": "r", "task_queue": "q", "taken_by": json.dumps(handled_by)}
        self._add("notices", id=id, attempts=attempts, **times, **fields)

    def add_rule(self, id, args, schema):
        """Add a rule, with the approval that it was made from. A schema of `None` means that this was pruned."""
        call, author = {"tool": "refund", "created_at": now()}, {"name": "ann", "groups": []}
        self._add("rules", id=id, agent=id, args=args and self._content(args), author=self._content(author), **call)
        entry = {"actor": self._content("ann"), "details": self._content({}), "time": now()}
        self._add("audit", action="rule.created", approval_id=id, rule_id=id, **entry)
        if schema is not None:
            ids = {"id": id, "root_id": id, "run_id": id, "call_key": f"{id}#1.0", "path": "[]"}
            asked = {"args": self._content(args or {}), "reply_schema": self._content(schema), "lapses_as": "expired"}
            self._add(
                "approvals", status="approved", guarded=False, can_remember=True, heard=True, **ids | asked | call
            )

    async def upgrade(self, keys=None):
        """Write the rows, upgrade the database, and return an app that uses it."""
        await asyncio.to_thread(self._write_rows)
        app = Retinue(database_url=self.url, encryption_keys=self.keys if keys is None else keys)
        assert await app._engine.database.upgrade()
        return app

    def _add(self, table, **values):
        self._rows.setdefault(f"retinue_{table}", []).append(values)

    def _content(self, value):
        text = json.dumps(value, separators=(",", ":"))
        return "!" + Fernet(self.keys[0]).encrypt(text.encode()).decode() if self.keys else text

    def _write_rows(self):
        engine = create_engine(engines.parse_url(self.url))
        with engine.begin() as connection:
            while self._rows:
                name, rows = self._rows.popitem()
                connection.execute(insert(Table(name, MetaData(), autoload_with=connection)), rows)
        engine.dispose()


@pytest.fixture
async def old(empty_database_url, monkeypatch):
    database, migrate = Retinue(database_url=empty_database_url)._engine.database, command.upgrade
    with monkeypatch.context() as patch:
        patch.setattr(command, "upgrade", lambda config, _: migrate(config, "0001"))
        await database.upgrade()
    database.close()
    return OldDatabase(empty_database_url, [KEY])


@pytest.fixture
def empty_database_url(request, tmp_path):
    on_postgres = request.config.getoption("--postgres")
    return request.getfixturevalue("postgres").new_database() if on_postgres else f"sqlite:///{tmp_path / 'old.db'}"


def deploy_refund(app, default_amount):
    def refund(order: str, amount: int = default_amount, note: str = "private"): ...

    app._engine.installation.tools.tools.pop("refund", None)
    app.tool(refund, approval=True)


async def rule_applies(app, rule_id):
    """Return whether the rule covers a call that gives only the order."""
    [rule] = [one for one in await app.approvals.rules() if one.id == rule_id]
    args = app._engine.installation.tools.require("refund").validate('{"order": "A"}')
    return args.agree_with(rule.args, wholly=True)


async def test_an_event_that_some_hooks_had_handled_reaches_only_the_other_hooks(old):
    hooks = {"run.ended": ["<lambda>", "mail", "<lambda> (3)"]}
    old.add_event("new", attempts=0)
    old.add_event("all failed")
    old.add_event("mailed", ["1:mail"], attempts=3)
    old.add_event("first lambda", ["0:<lambda>", "1:mail"])
    old.add_event("second lambda", ["2:<lambda>"])
    for number in range(510):  # This is more than one batch.
        old.add_event(f"many {number}", ["0:<lambda>", "1:mail", "2:<lambda>"])
    app = await old.upgrade()
    database = app._engine.database

    await database.write(hook_outbox.remove_unwanted, "q", hooks)
    while await database.read(hook_outbox.has_events, "q", hooks):
        await database.write(hook_outbox.fan_out, "q", hooks)

    due = {hook: await database.read(hook_outbox.due, "q", "run.ended", hook, 1000) for hook in hooks["run.ended"]}
    assert {hook: {delivery.event_id for delivery in found} for hook, found in due.items()} == {
        "<lambda>": {"new", "all failed", "mailed", "second lambda"},
        "mail": {"new", "all failed", "second lambda"},
        "<lambda> (3)": {"new", "all failed", "mailed", "first lambda"},
    }
    await database.write(lambda session: session.exec(update(DeliveryRow).values(due_at=now() - timedelta(hours=1))))
    while await database.write(hook_outbox.remove_unwanted, "q", hooks):
        pass
    tables = await dump(app)
    assert (tables["retinue_notices"], len(tables["retinue_deliveries"])) == ([], sum(map(len, due.values())))


@pytest.mark.parametrize("keys", [[KEY], []], ids=["encrypted", "not encrypted"])
async def test_a_rule_gets_the_defaults_that_its_tool_had_and_applies_until_they_change(old, keys):
    old.keys, schema = keys, refund_schema(amount=10, note="private")
    old.add_rule("short", {"order": "A"}, schema)
    old.add_rule("whole", {"order": "A", "amount": 5, "note": ""}, schema)
    old.add_rule("any", None, schema)
    old.add_rule("pruned", {"order": "A"}, None)
    old.add_rule("malformed", {"order": "A"}, {"anyOf": None})
    app = await old.upgrade()

    filled = {"order": "A", "amount": 10, "note": "private"}
    assert {rule.id: rule.args for rule in await app.approvals.rules()} == {
        "short": filled,
        "whole": {"order": "A", "amount": 5, "note": ""},
        "any": None,
        "pruned": {"order": "A"},
        "malformed": {"order": "A"},
    }
    assert ("private" in repr((await dump(app))["retinue_rules"])) == (not keys)
    deploy_refund(app, default_amount=10)
    # Nothing says which defaults were approved for a rule whose approval is gone, so its calls ask again.
    assert [await rule_applies(app, rule) for rule in ("short", "pruned")] == [True, False]
    assert {one.id for one in await app.check()} == {"pruned", "malformed"}
    deploy_refund(app, default_amount=1000)
    assert not await rule_applies(app, "short")


async def test_an_upgrade_without_the_key_changes_nothing_and_can_be_repeated_with_it(old, monkeypatch):
    old.add_event("mailed", ["0:mail"])
    old.add_rule("short", {"order": "A"}, refund_schema(amount=10))
    migrate = command.upgrade
    with monkeypatch.context() as patch:  # Stop at the schema of release 0.2.0.
        patch.setattr(command, "upgrade", lambda config, _: migrate(config, "0004"))
        await old.upgrade()

    await refused("encryption_key_missing", old.upgrade(keys=[]))
    app = await old.upgrade()

    assert [rule.args for rule in await app.approvals.rules()] == [{"order": "A", "amount": 10}]
    assert [row.hook for row in (await dump(app))["retinue_deliveries"]] == ["mail"]


async def test_after_an_upgrade_with_a_new_key_a_process_without_it_is_refused(old):
    old.keys = []
    old.add_rule("short", {"order": "A"}, refund_schema(amount=10))
    await old.upgrade(keys=[KEY])
    await refused("encryption_key_missing", Retinue(database_url=old.url).agents.list())


@pytest.mark.parametrize(
    ("called", "offered", "tool"),
    [
        ("crm_find", {"crm_find": "crm.find"}, "crm.find"),
        ("crm_made_up", {"crm_find": "crm.find"}, None),
        ("crm_find", {}, "crm.find"),
        ("crm_for Ann\0", {}, None),
    ],
)
def test_a_name_that_a_model_made_up_is_not_stored_as_an_mcp_tools_name(called, offered, tool):
    assert mcp_tool_behind(called, ["crm"], offered) == tool


@pytest.mark.parametrize("keys", [[KEY], []], ids=["encrypted", "not encrypted"])
async def test_stored_scores_keep_their_names(empty_database_url, monkeypatch, keys):
    old, migrate = OldDatabase(empty_database_url, keys), command.upgrade
    database = Retinue(database_url=old.url, encryption_keys=keys)._engine.database
    with monkeypatch.context() as patch:
        patch.setattr(command, "upgrade", lambda config, _: migrate(config, "0004"))
        await database.upgrade()
    database.close()
    score = {"root_id": "r", "scorer_digest": "d", "scorer": old._content("ann"), "value": 1, "time": now()}
    for number in range(510):  # This is more than one batch.
        old._add("scores", run_id=f"r{number % 7}", name=f"private-{number}", **score)

    app = await old.upgrade()

    def read(session):
        return {(row.name, row.name_digest == digests.of(session, row.name)) for row in session.exec(select(ScoreRow))}

    assert await app._engine.database.read(read) == {(f"private-{number}", True) for number in range(510)}
    assert ("private" in repr(await dump(app))) == (not keys)
