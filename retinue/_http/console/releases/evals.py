"""The console's pages for evals."""

import asyncio
import difflib
import re
from collections.abc import Mapping

from fastapi import APIRouter, Request, Response

from retinue._http.common.current_app import App
from retinue._http.common.principals import Operator, Viewer
from retinue._http.common.refusals import status_of
from retinue._http.common.shapes import AfterNumber, page_of
from retinue._http.console.pages import clipped, filled_fields, page, redirect, typed_in
from retinue._operations import reading
from retinue._operations.evals import start_eval
from retinue_registry.common.errors import RetinueError
from retinue_registry.records.base import build_request
from retinue_registry.records.trials import ComparedCase, EvalRequest

router = APIRouter()

Pieces = list[tuple[str, bool]]
"""The pieces of one of two compared texts. Each piece has a flag that is true if the other text lacks the piece."""

_PAGE_SIZE = 20
_LONGEST_COMPARED = 5000


@router.get("/evals")
async def list_evals(request: Request, app: App, _: Viewer, after: str | None = None) -> Response:
    return await _list_page(request, app, after, request.query_params)


@router.post("/evals")
async def start(request: Request, app: App, who: Operator) -> Response:
    typed = await typed_in(request)
    try:
        fields = {"name": "", **filled_fields(EvalRequest, typed)}
        started = await start_eval(app._engine, build_request(EvalRequest, fields), None, who)
    except RetinueError as error:
        return await _list_page(request, app, None, typed, error)
    return redirect(request, "evals", started.id)


@router.get("/evals/{id}")
async def show(
    request: Request, app: App, _: Viewer, id: str, after: AfterNumber = None, notable: bool = False
) -> Response:
    result = await app.evals.get(id, cases=False)
    cases = await reading.compared_cases(app._engine, id, min(after or 0, result.total), _PAGE_SIZE + 1, notable)
    found = page_of(cases, _PAGE_SIZE, lambda case: case.number)
    answers = await asyncio.to_thread(lambda: list(map(_side_by_side, found.items)))
    return page(request, "eval.html", result=result, found=found, answers=answers, notable=notable)


@router.post("/evals/{id}/cancel")
async def cancel(request: Request, app: App, who: Operator, id: str) -> Response:
    await app.evals.cancel(id, by=who)
    return redirect(request, "evals", id)


async def _list_page(
    request: Request, app: App, after: str | None, typed: Mapping[str, str], error: RetinueError | None = None
) -> Response:
    return page(
        request,
        "evals.html",
        status_of(error) if error else 200,
        found=page_of(await app.evals.list(after=after, limit=_PAGE_SIZE + 1), _PAGE_SIZE, lambda one: one.id),
        names=await app._engine.registry.skipping_failures([]).catalog.names(),
        typed=typed,
        error=error,
    )


def _side_by_side(case: ComparedCase) -> tuple[Pieces, Pieces]:
    """Compare an eval case's recorded answer with its new answer word by word, for highlighting.

    Return the recorded and the new answer, each as a list of (text, whether that text differs) pairs.
    """
    texts = ("" if one is None else clipped(one, _LONGEST_COMPARED) for one in (case.baseline_output, case.output))
    old, new = (re.findall(r"\w+\s*|\W", text) for text in texts)
    blocks, is_marked = difflib.SequenceMatcher(None, old, new).get_opcodes(), bool(old and new)
    return (
        [("".join(old[start:end]), is_marked and tag != "equal") for tag, start, end, _, _ in blocks if start < end],
        [("".join(new[start:end]), is_marked and tag != "equal") for tag, _, _, start, end in blocks if start < end],
    )
