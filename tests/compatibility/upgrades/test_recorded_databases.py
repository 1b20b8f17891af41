"""The database that was recorded with each release is upgraded."""

import gzip

import pytest

from tests.compatibility import scenes_0_2
from tests.compatibility.record import RECORDINGS
from tests.support.dumps import dump
from tests.support.refusals import refused


@pytest.mark.slow
async def test_a_check_leaves_an_old_database_as_it_is_and_the_upgrade_records_each_call(tmp_path):
    for recording in (RECORDINGS / "0.1.0", RECORDINGS / "0.2.0"):
        old = gzip.decompress((recording / "retinue.db.gz").read_bytes())
        (file := tmp_path / f"{recording.name}.db").write_bytes(old)
        app = scenes_0_2.make_app(database_url=f"sqlite:///{file}")
        await refused("database_outdated", app.check())
        assert await app._engine.database.upgrade()

        tables = await dump(app)
        records = {row.id: row for row in tables["retinue_tool_calls"]}
        assert None not in records
        asked = [row for row in tables["retinue_approvals"] if row.tool]
        assert [records[row.call_id].approval_id for row in asked] == [row.id for row in asked] != []
        assert [one.args for one in await app.calls.list(run_id="long")] == [{"text": "x"}] * 12
        assert await app.check() == []
        app._engine.database.close()
