"""A user's own module, whose name a Temporal project is likely to have."""

from pydantic import BaseModel
from temporalio import workflow

import retinue


class Verdict(BaseModel):
    urgent: bool


@workflow.defn
class Triage:
    @workflow.run
    async def run(self, kind: str, name: str, options: dict) -> str:
        start = retinue.workflow.run_flow if kind == "flow" else retinue.workflow.run_agent
        try:
            run = await start(name, "The site is down.", output_type=Verdict, user="u1", **options)
        except retinue.AgentRunError as error:
            return f"caught {error.code}" + (f", {error.reason}" if error.reason else "")
        return f"{run.reference}: {run.output!r}, {run.tree_usage.total_tokens} tokens"
