"""Tools that were written for Pydantic AI."""

from contextlib import nullcontext

import pytest
from pydantic import BaseModel
from pydantic_ai import BinaryContent, FunctionToolset, ModelRetry, RunContext, Tool, ToolReturn

from retinue import RetinueError
from retinue.testing import call
from tests.support.samples import PNG
from tests.support.scripts import heard, report


class Order(BaseModel):
    number: int


def find(ctx: RunContext[dict], order: Order) -> str:
    """Find an order."""
    if order.number not in ctx.deps:
        raise ModelRetry("There is no such order.")
    return ctx.deps[order.number]


def plain() -> str:
    return "plain"


async def test_pydantic_ai_tools_get_retinues_deps_and_pass_its_checks(make_world):
    world, toolset = await make_world(lifespan=lambda: nullcontext({7: "shipped"})), FunctionToolset([find])

    @toolset.tool(requires_approval=True)
    async def refund(ctx: RunContext[dict], amount: int) -> ToolReturn:
        return ToolReturn(f"{amount}, approved: {ctx.tool_call_approved}", metadata="not for the model")

    world.app.add_toolset(toolset, approval=lambda ctx, args: False)
    world.app.tool(Tool(lambda: BinaryContent(PNG, media_type="image/png"), name="label"))
    world.app.tool(name="look_up")(find)
    calls = [call("find", number=7), call("look_up", number=8), call("find", number="x"), call("refund", amount=5)]
    await world.agent("a", [*calls, call("label")], report, tools=["find", "look_up", "refund", "label"])
    handle = await world.start("a")
    await world.app.approvals.approve((await world.pending(handle))[0].id)
    found, missing, invalid, refunded, _ = heard(await handle.result())
    assert (found, missing, refunded) == ("shipped", "There is no such order.", "5, approved: True")
    assert ("number" in invalid, world.provider.requests[0].tools["find"]) == (True, "Find an order.")
    assert world.provider.requests[1].attachments == [("image/png", PNG)]


async def test_a_tool_from_a_schema_and_one_with_a_timeout_work_as_flow_steps(world):
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}}
    world.app.tool(Tool.from_schema(lambda a: a + 1, "add", "Add one.", schema))
    world.app.add_toolset(FunctionToolset([Tool(lambda: world.release.wait(), name="stuck")], timeout=0.2))
    await world.flow("f", {"name": "add", "tool": "add", "args": {"a": 1}}, {"name": "stuck", "tool": "stuck"})
    added, stuck = (await world.run("f")).steps
    assert (added.output, stuck.error.code) == (2, "timed_out")


def test_a_model_of_ones_own_may_be_named_run_context(app):
    class RunContext(BaseModel):
        run: str

    @app.tool
    def describe(context: RunContext):
        return context.run

    assert "run" in app._tools.require("describe").definition.parameters_json_schema["properties"]


@pytest.mark.parametrize(
    ("toolset", "reason"),
    [
        (FunctionToolset([Tool(plain, prepare=lambda ctx, tool: tool)]), "it has `prepare`"),
        (FunctionToolset([plain], sequential=True), "it is `sequential`"),
        (FunctionToolset([plain], instructions="Be brief."), "has instructions"),
        (FunctionToolset([plain]).prefixed("shop"), "A PrefixedToolset finds its tools as it runs"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_reason(app, toolset, reason):
    with pytest.raises(RetinueError, match=reason):
        app.add_toolset(toolset)
