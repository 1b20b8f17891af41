import json
import uuid

import pytest

from retinue import AgentDefinition
from retinue_activities import wire
from retinue_activities.approvals import requesting
from retinue_registry.store.approvals import approvals, rules
from retinue_registry.store.runs import runs
from retinue_registry.store.tree import run_state


@pytest.fixture
def payer(world):
    """Return a function that saves the agent `payer`, whose tool needs approval, and returns the paid amounts."""

    async def make(amount=300, **options):
        paid = []

        @world.app.tool(**{"approval": True, **options})
        def pay(amount: int):
            paid.append(amount)
            return f"paid {amount}"

        await world.tool_user("payer", "pay", amount=amount)
        return paid

    return make


@pytest.fixture
def ask(app):
    """Return a function that stores a new run's request to call the tool `pay`. It needs no Temporal server."""

    async def ask(args, agent="payer", instructions=""):
        installation, run_id = app._engine.installation, str(uuid.uuid4())
        await app.agents.save(AgentDefinition(name=agent, model="openai:unused", instructions=instructions))
        root = await installation.plan_root(run_id, wire.RunRequest(name=agent, input="go"), "unused", "test")
        tool, text = installation.tools.require("pay"), args if isinstance(args, str) else json.dumps(args)
        call = wire.ToolCall(key=run_id, name=tool.name, args=text, timeout=tool.timeout)
        request = requesting.approval_request(installation, call, tool, text)

        def store(session):
            state = run_state.lock(session, runs.create_root(session, root).id)
            draft = approvals.draft(state, request)
            rule_ids = [rule.id for rule in rules.matching(session, agent, draft)]
            return approvals.request(session, state, draft, *rule_ids[:1]).id

        return await app.approvals.get(await installation.database.write(store))

    return ask


@pytest.fixture
def add_pay_tool(app):
    def pay(amount: int): ...

    return lambda **options: app.tool(pay, approval=True, **options)
