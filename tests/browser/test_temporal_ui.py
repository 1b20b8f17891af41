import pytest
from playwright.async_api import expect

from retinue._server.embedded import embedded_server
from tests.browser.shop import MARKUP, REQUEST
from tests.support.world import World


async def metadata_of(page, run):
    """The rendered summary, details and current details, each of which the UI puts in a frame."""
    await page.goto(run.url)
    await page.get_by_role("tab", name="User Metadata").click()
    await expect(page.locator("iframe")).to_have_count(3)
    return [page.locator("iframe").nth(index).content_frame.locator("body") for index in range(3)]


async def test_a_run_reads_like_a_story(world, shop, page, photograph):
    run = await (await world.start("support", REQUEST)).result(until="paused")
    [approval] = await world.pending(run)
    billing = run.children[1]

    await page.set_viewport_size({"width": 1280, "height": 920})
    for shown, labels in [
        (billing, ["child deadline 2m", "tool: refund", "approval of refund expires"]),
        (run, ["arrived broken", "model: gpt-5, turn 2", "shipping@1 · pinned · called by support@1"]),
    ]:
        await page.goto(shown.url)
        for label in labels:
            await expect(page.get_by_text(label).first).to_be_visible()
    await photograph("temporal")

    summary, details, current = await metadata_of(page, billing)
    await expect(summary).to_contain_text("billing@1 · pinned · called by support@1")
    await expect(details).to_contain_text("child_deadline: 2m")
    await expect(current).to_contain_text(f"retinue approvals approve {approval.id} --group managers")


async def test_names_and_inputs_stay_text_in_markdown(world, shop, page):
    name, careless = "**a** <i> [b](c) _d_ www.e.example", (await world.app.agents.get("careless")).definition
    await world.app.agents.save(careless.model_copy(update={"name": name}))
    run = await (await world.start(name, f"```\n{MARKUP}")).result(until="paused")
    summary, details, _ = await metadata_of(page, run)
    await expect(summary).to_contain_text(f"{name}@1")
    await expect(details).to_contain_text("**bold**")
    assert [await frame.locator("a, img, i, em, strong").count() for frame in (summary, details)] == [0, 0]


async def test_a_failure_shows_its_code_and_cause(world, shop, page):
    run = await world.run("careless", budget={"max_tokens": 0})
    await world.closed_as(run)
    await page.goto(run.url)
    for words in ("run_budget_exceeded", "max_tokens is 0"):
        await expect(page.get_by_role("textbox").last).to_contain_text(words)


@pytest.mark.parametrize(("press", "code"), [("cancel", "run_cancelled"), ("terminate", "run_terminated")])
@pytest.mark.sweeper
async def test_cancel_and_terminate_reach_the_record(world, shop, page, press, code):
    run = await (await world.start("support", REQUEST)).result(until="paused")
    await page.goto(run.url)
    if press == "cancel":
        await page.get_by_role("button", name="Request Cancellation").click()
    else:
        await page.get_by_role("button", name="More Actions").click()
        await page.get_by_role("menuitem", name="Terminate").click()
    await page.locator("dialog[open]").get_by_test_id("confirm-modal-button").click()

    ended = await world.settled(run)
    assert (ended.error.code, ended.children[1].status, await world.app.approvals.list()) == (code, "cancelled", [])


@pytest.fixture
async def world(provider, tmp_path, monkeypatch):
    """With a server of its own, so that its lists show no other test's runs."""
    async with embedded_server(tmp_path / "server", ui_port=0) as server:
        monkeypatch.setenv("RETINUE_TEMPORAL_UI_URL", server.ui_url)
        world = World(server.address, tmp_path, provider)
        async with world.app, world.worker():
            yield world
            world.release.set()
