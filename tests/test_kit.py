import asyncio

import pytest
from temporalio.client import Client
from temporalio.testing import WorkflowEnvironment

from retinue import AgentDefinition, Approvers, Retinue
from retinue.testing import TestKit, call, outline
from retinue_registry.store.tree import run_state
from tests.support import mcp_server
from tests.support.waiting import eventually


@pytest.fixture
def app():
    app = Retinue(lifespan=lambda: 1 / 0)
    app.tool(name="deps")(lambda ctx: ctx.deps)
    return app


@pytest.mark.slow
async def test_the_kit_starts_its_own_server_replaces_deps_and_stubs_agents_that_are_not_defined(app):
    async with TestKit(app, deps="fake") as kit:
        kit.stub("elsewhere", lambda text: {"received": text})
        kit.script("a", [call("deps"), call("elsewhere", query="hi")], lambda prompt: " ".join(prompt.results))
        settings = {"sub_agents": {"call_mode": "tool"}, "budget": {"max_cost": 1}}
        await kit.apply(
            AgentDefinition(name="a", model="openai:gpt-5", tools=["deps"], callable_agents=["elsewhere@3"], **settings)
        )
        run = await kit.run("a", "go")
    assert (run.output, outline(run)) == ('fake {"received": "hi"}', ["a: completed", "  elsewhere: completed"])


async def test_on_the_users_own_environment_an_agent_with_no_script_reaches_no_provider(app, temporal, provider):
    environment = WorkflowEnvironment.from_client(await Client.connect(temporal))
    async with TestKit(app, deps=None, temporal=environment.client) as kit:
        await kit.apply(AgentDefinition(name="a", model="openai-chat:a"))
        assert (outline(await kit.run("a", "go")), provider.requests) == (["a: failed (no_script)"], [])


async def test_a_script_keeps_its_turns_under_a_history_limit_and_mcp_servers_are_replaced(app, retinue_kit):
    app.add_mcp_server("files", command=["no-such-program"], approval=["files.whoami"])
    app.add_mcp_server("crm", command=["no-such-program"])
    async with retinue_kit(app, deps=None, mcp_servers={"files": mcp_server.server}) as kit:
        kit.script(
            "a",
            *(call("files_read", path=path) for path in "abc"),
            lambda prompt: prompt.results[0] + prompt.instructions,
        )
        await kit.apply(AgentDefinition(name="a", model="openai:x", tools=["files.*", "crm.*"], history_limit=3))
        assert (await kit.run("a", "go")).output.startswith("""["c"]The tools of 'crm' are unavailable""")


@pytest.mark.slow
async def test_the_kit_waits_for_a_run_that_is_queued_behind_a_later_run_of_its_conversation(app, retinue_kit):
    app.tool(name="pay", approval=True)(lambda: "paid")
    is_answering, may_answer = asyncio.Event(), asyncio.Event()

    async def slowly(prompt):
        is_answering.set()
        await may_answer.wait()
        return "It still waits."

    async with retinue_kit(app, deps=None) as kit:
        kit.script("a", call("pay"), slowly, "It is paid.")
        await kit.apply(AgentDefinition(name="a", model="openai:x", tools=["pay"]))
        waiting = await kit.run("a", "Pay.", conversation="c")
        await kit.app.start("a", "Any news?", conversation="c")
        await is_answering.wait()

        approving = asyncio.create_task(kit.approve())
        read = kit.app._engine.database.read
        await eventually(lambda: read(lambda session: run_state.read(session, waiting.id).run.is_idle))
        await asyncio.wait([approving], timeout=0.3)  # The kit looks at the queued run several times meanwhile.
        may_answer.set()
        assert (await approving).output == "It is paid."


@pytest.mark.parametrize("name", ["read", "files.read", "files_read", "*", "raed"])
async def test_any_spelling_of_an_mcp_tool_and_any_typo_needs_approval(app, retinue_kit, name):
    app.add_mcp_server("files", command=["no-such-program"], approval=[name])
    async with retinue_kit(app, deps=None, mcp_servers={"files": mcp_server.server}) as kit:
        kit.script("a", call("files_read", path="a"), "done")
        await kit.apply(AgentDefinition(name="a", model="openai:x", tools=["files.read"]))
        assert (await kit.run("a", "go")).status == "awaiting_approval"


@pytest.mark.parametrize(
    ("approvers", "voters"),
    [(Approvers("legal", count=3), ["test", "test-2", "test-3"]), (Approvers(user=True), ["una"])],
    ids=["several people", "the user"],
)
async def test_the_kit_sends_a_reminder_and_approves_as_whoever_is_needed(app, retinue_kit, approvers, voters):
    reminded = []
    app.on("approval.reminder")(lambda event: reminded.append(event.approval.id))
    app.tool(name="sign", approval=True, approvers=approvers, remind="1d")(lambda: "signed")
    async with retinue_kit(app, deps=None) as kit:
        kit.script("a", call("sign"), lambda prompt: prompt.results[0])
        await kit.apply(AgentDefinition(name="a", model="openai:x", tools=["sign"]))
        await kit.run("a", "go", user="una")
        await kit.remind(request := await kit.pending())
        assert reminded == [request.id]
        assert (await kit.approve()).output == "signed"
        assert [vote.by for vote in (await kit.app.approvals.get(request.id)).votes] == voters


@pytest.mark.slow
async def test_a_script_reads_notices_and_a_hook_that_uses_the_app_reaches_the_kits_copy(app, retinue_kit):
    app.tool(name="pay", approval=True)(lambda: "Paid.")

    @app.on("approval.decided")
    async def tell(event):
        await app.runs.get(event.approval.root_id).result()
        await app.conversations.get("c").notify("From the hook.")

    async with retinue_kit(app, deps=None) as kit:
        kit.script("a", call("pay"), lambda prompt: " / ".join([prompt.input, *prompt.results, *prompt.notices[:1]]))
        await kit.apply(AgentDefinition(name="a", model="openai:gpt-5", tools=["pay"]))
        await kit.run("a", "pay", conversation="c")
        assert (await kit.run("a", "news?", conversation="c")).output == "news?"
        assert (await kit.notify("c", "Shipped.")).output == "news? / Shipped."
        assert '"Paid."' in (await kit.approve()).output
        async for event in kit.app.conversations.get("c").events():
            if event.kind == "text.delta" and event.text == "news? / From the hook.":
                break
