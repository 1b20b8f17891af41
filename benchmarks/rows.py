"""The suites for a database that has grown: lists, and pruning. Its rows are copies of one real tree's."""

from statistics import median

from sqlalchemy import text

from benchmarks.installation import installation, seconds_of
from benchmarks.report import table
from retinue import AgentDefinition
from retinue_registry.store.sql.tables import Table
from tests.support.resources import accounting_for_sql

# These tables are copied, besides those whose rows belong to a tree.
_ALSO_COPIED = {"retinue_requests", "retinue_rules", "retinue_audit", "retinue_names", "retinue_versions"}
_NAME_COLUMNS = {"retinue_versions": "name", "retinue_names": "name"}
_ID_COLUMNS = {
    *("id", "root_id", "run_id", "parent_id", "lineage", "head"),
    *("key", "call_key", "call_id", "approval_id", "rule_id"),
}


async def lists(_, server):
    pages = {
        "Runs": lambda app: app.runs.list(limit=50, children=False),
        "Runs of one agent": lambda app: app.runs.list(name="payer", limit=50, children=False),
        "Runs with a rare status": lambda app: app.runs.list(status="failed", limit=50, children=False),
        "Runs with callees": lambda app: app.runs.list(limit=50, children=False, callees=True),
        "The inbox": lambda app: app.approvals.list(limit=50),
        "All approvals": lambda app: app.approvals.list(status=None, limit=50),
        "Expired approvals": lambda app: app.approvals.list(status="expired", limit=50),
        "The audit log": lambda app: app.approvals.audit(limit=50),
        "Standing rules": lambda app: app.approvals.rules(limit=50),
        "Agents": lambda app: app.agents.list(limit=50),
    }
    await compare_sizes(server, fill, pages)


async def compare_sizes(server, fill, pages, sizes=(10_000, 100_000), noun="runs"):
    async with installation(server) as (small, _), installation(server) as (large, _):
        await fill(small, sizes[0])
        await fill(large, sizes[1])
        times = {}
        for title, page in pages.items():  # In turns, so that the machine's moods fall on both alike.
            rounds = [[await seconds_of(page(client)) for client in (small, large)] for _ in range(50)]
            times[title] = [median(own) for own in zip(*rounds, strict=True)]
    table(
        ["", f"ms at {sizes[0]:,} {noun}", f"At {sizes[1]:,}"],
        [
            [title, f"{1000 * few:.1f}", f"{1000 * many:.1f} ({many / few:.2f}x)"]
            for title, (few, many) in times.items()
        ],
    )


async def pruning(_, server):
    rows = []
    for runs in (500, 5000):
        async with installation(server) as (client, _):
            await fill(client, runs)
            with accounting_for_sql() as account:
                seconds = await seconds_of(client.runs.prune(0))
            assert not await client.runs.list()
        rows.append([f"{runs:,}", f"{seconds:.1f}", f"{1000 * account.longest_write_seconds:.0f}"])
    table(["Trees", "Seconds", "Longest write, ms"], rows)


async def fill(client, runs, **expressions):
    """Copy a plain run, a run with an approval and a rule, and a stored agent. `expressions` give columns' values."""
    await client.agents.save(AgentDefinition(name="stored", model="scripted:plain"))
    handle = await client.start("payer", "go")
    await handle.result(until="paused")
    await client.approvals.approve((await client.approvals.list())[0].id, remember=True)
    await handle.result()

    def copy(session):
        connection = session.connection()
        for name, of in Table.metadata.tables.items():
            if "root_id" in of.columns or name in _ALSO_COPIED:
                columns = [column for column in of.columns if column is not of.autoincrement_column]
                names = ", ".join(f'"{one.name}"' for one in columns)
                values = ", ".join(expressions.get(one.name) or _copied(one) for one in columns)
                series = f"generate_series(1, {runs // 2 - 1}) AS copy"
                connection.execute(text(f"INSERT INTO {name} ({names}) SELECT {values} FROM {name}, {series}"))
        connection.execute(text("ANALYZE"))

    await client._engine.database.write(copy)


def _copied(column):
    if column.name in _ID_COLUMNS or _NAME_COLUMNS.get(column.table.name) == column.name:
        return f"{column.name} || '-' || copy"
    return "created_at - copy * interval '1 second'" if column.name == "created_at" else f'"{column.name}"'
