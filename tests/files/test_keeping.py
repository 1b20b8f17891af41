"""How files are stored, for whom, and for how long."""

import asyncio
import base64
import os
from datetime import timedelta

import pytest
from cryptography.fernet import Fernet
from sqlalchemy import update
from sqlmodel import select

from retinue import AgentDefinition, File, Retinue
from retinue._client.files import upload_files
from retinue.testing import call
from retinue_registry.common.system import now
from retinue_registry.store.sql.tables import FileRow
from tests.support.dumps import dump
from tests.support.processes import Cli
from tests.support.provider import fail
from tests.support.refusals import refused
from tests.support.samples import ARCHIVE, BILL, PNG, SHOT
from tests.support.waiting import eventually


def count_files(request):
    return f"{len(request.attachments)} files"


async def names(app):
    def read(session):
        return sorted(row.info.name for row in session.exec(select(FileRow)))

    return await app._engine.database.read(read)


@pytest.mark.slow
async def test_a_large_file_is_stored_once_and_stays_out_of_history(world):
    @world.app.tool
    def measure(file: File):
        return [len(file.data), file]

    large = File(os.urandom(20 * 2**20), name="large.bin")
    await world.agent("reader", call("measure", file=large.handle), lambda asked: asked.results[0], tools=["measure"])
    await world.caller("top", "reader", times=2)
    runs = [await world.run("top", files=files) for files in ([], [large])]
    without, with_file = [len((await world.histories(run))[0].to_json()) for run in runs]
    assert (with_file - without < 2000, runs[1].output.count(str(20 * 2**20))) == (True, 2)
    assert len((await dump(world.app))["retinue_file_chunks"]) == 20


@pytest.mark.parametrize(
    ("make", "code", "words"),
    [
        (lambda: [File("missing.pdf")], "invalid_file", "Cannot read the file 'missing.pdf'"),
        (lambda: [File(".")], "invalid_file", "Is a directory"),
        (lambda: [SHOT, File(b"", name="empty.png")], "invalid_file", "'empty.png' is empty"),
        (lambda: [File("/dev/zero")], "limit_exceeded", "larger than 20 MiB"),
        (lambda: [SHOT] * 21, "limit_exceeded", "the limit is 20"),
        (lambda: [File(PNG, media_type="png")], "invalid_input", "no media type"),
        (lambda: ["bill.pdf"], "invalid_input", "pass File('bill.pdf')"),
        (lambda: SHOT, "invalid_input", "takes a list"),
        (lambda: ["upload_1"], "unknown_file", "kept for a day"),
    ],
)
async def test_a_bad_file_is_refused_before_a_run_starts(app, make, code, words):
    await app.agents.save(AgentDefinition(name="a", model="openai:any"))

    async def start():
        await app.start("a", "go", files=make())

    assert words in await refused(code, start())
    assert (await app.runs.list(), await names(app)) == ([], [])


async def test_a_start_with_the_same_id_needs_the_same_files(world):
    await world.agent("a", count_files)
    for _ in range(2):
        assert (await world.run("a", files=[SHOT], id=world.id("once"))).output == "1 files"
    assert "other files" in await refused("run_id_conflict", world.run("a", files=[BILL], id=world.id("once")))


async def test_files_are_encrypted_and_outlast_a_change_of_keys(make_world):
    old, new = Fernet.generate_key().decode(), Fernet.generate_key().decode()
    world = await make_world(worker=False, encryption_keys=[old])
    await world.agent("a", count_files)
    async with world.worker():
        run = await world.run("a", files=[BILL])
    stored = repr(await dump(world.app))
    assert not any(secret in stored for secret in ("bill.pdf", base64.b64encode(BILL.data).decode(), BILL.handle))
    only_new = Retinue(**world.settings, encryption_keys=[new])
    await Cli(world.folder, world.environment).ok("db", "encrypt", RETINUE_ENCRYPTION_KEYS=f"{new},{old}")
    assert (await only_new.runs.get(run.id).file(BILL.handle)).data == BILL.data
    await only_new.runs.prune(0)
    only_new._engine.database.close()


@pytest.mark.database
async def test_a_file_is_deleted_with_its_last_tree_and_erasing_a_user_deletes_their_uploads(direct):
    await direct.agent("a", count_files)
    await direct.run("a", files=[SHOT, BILL], user="ann", conversation="first")
    await direct.run("a", files=[SHOT], user="ann")
    await direct.run("a", files=[SHOT], user="bob")
    await upload_files(direct.app._engine, None, [ARCHIVE], None, "ann")
    await direct.app.runs.prune(conversation="first")
    assert await names(direct.app) == ["logs.zip", "shot.png", "shot.png"]
    await direct.app.runs.prune(user="ann", trials=True)
    assert await names(direct.app) == ["shot.png"]
    await direct.app.runs.prune(0)
    assert [name for name, rows in (await dump(direct.app)).items() if rows and "file" in name] == []


@pytest.mark.database
@pytest.mark.sweeper
async def test_an_upload_that_no_run_uses_is_removed(world):
    await world.agent("a", count_files)
    await world.run("a", files=[SHOT])
    await asyncio.gather(*(upload_files(world.app._engine, None, [SHOT, BILL], None, None) for _ in range(3)))
    expiring = update(FileRow).values(expires_at=now() - timedelta(seconds=1))
    await world.app._engine.database.write(lambda session: session.exec(expiring))

    async def only_the_used_one_is_left():
        return await names(world.app) == ["shot.png"]

    await eventually(only_the_used_one_is_left)


@pytest.mark.slow
@pytest.mark.database
async def test_resumes_forks_and_evals_have_the_files_and_a_saved_case_outlasts_pruning(world):
    world.app.tool(name="scan")(lambda: BILL)

    def answer(request):
        return fail(401)(request) if len(world.provider.requests) == 2 else count_files(request)

    await world.agent("a", call("scan"), answer, tools=["scan"])
    resumed = await world.resume(await world.run("a", files=[SHOT], user="ann"))
    assert resumed.output == "2 files"
    assert (await (await world.app.runs.fork(resumed.id, turn=1)).result()).output == "2 files"
    from_runs = await world.app.eval("a", from_runs=1)
    await world.app.evals.save("a", world.folder / "cases.yaml", from_runs=1)
    await world.app.runs.prune(0)
    assert await names(world.app) == []
    saved = await world.app.eval("a", cases=world.folder / "cases.yaml")
    assert [(one.cases[0].outcome, one.cases[0].changed) for one in (from_runs, saved)] == [("passed", False)] * 2
