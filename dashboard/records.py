"""The pages about a database: its workloads, a workload's records, and one record down to its assembly.

The file is opened for each request, so the pages show what a running tune has just stored.
"""

import itertools
from collections.abc import Callable
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route
from starlette.templating import Jinja2Templates

from ..compiler import Schedule, build, lower
from ..runtime.errors import ArgumentError, Error
from ..tuner.records.database import reading
from ..tuner.records.models import model_summaries
from ..tuner.records.records import Records, StoredTask

Context = dict[str, object]

_PAGE = 100
_VIEWS = {"schedule": "Schedule", "trace": "Trace", "loops": "Loops", "ll": "LLVM IR", "asm": "Assembly"}


class RecordPages:
    def __init__(self, db: Path, templates: Jinja2Templates):
        self._db, self._templates = db, templates
        with reading(db):
            pass  # A wrong file is refused now, and not on the first click.

    def routes(self) -> list[BaseRoute]:
        return [
            self._route("/records", "tasks.html", _all_tasks),
            self._route("/tasks/{number:int}", "task.html", _one_task),
            self._route("/records/{number:int}", "record.html", _one_record),
        ]

    def _route(self, path: str, template: str, gather: Callable[[Records, Request], Context]) -> Route:
        def page(request: Request) -> Response:
            try:
                with reading(self._db) as records:
                    return self._templates.TemplateResponse(request, template, gather(records, request))
            except Error as error:
                return self._templates.TemplateResponse(request, "error.html", {"error": error}, 404)

        return Route(path, page)


def _all_tasks(records: Records, _: Request) -> Context:
    tasks = [(task, records.count(task.id), next(records.ranked(task.id), None)) for task in records.tasks()]
    latest = {(summary.identity, summary.key): summary for summary in model_summaries(records)}
    return {"tasks": tasks, "models": list(latest.values())}


def _one_task(records: Records, request: Request) -> Context:
    if (task := records.task(_number(request))) is None:
        raise ArgumentError("the database has no such workload.")
    asked = request.query_params.get("page", "")
    page = int(asked) if asked.isdecimal() and len(asked) < 7 else 0
    by_age = request.query_params.get("order") == "age"
    start, stop = page * _PAGE, (page + 1) * _PAGE + 1
    listed = (
        records.latest(task.id, stop)[start:]
        if by_age
        else list(itertools.islice(records.ranked(task.id), start, stop))
    )
    return {
        "task": task,
        "count": records.count(task.id),
        "unchecked": records.unchecked(task.id),
        "records": listed[:_PAGE],
        "order": "age" if by_age else "speed",
        "page": page,
        "has_more": len(listed) > _PAGE,
    }


def _one_record(records: Records, request: Request) -> Context:
    if (found := records.find(_number(request))) is None:
        raise ArgumentError("the database has no such record.")
    task, record = found
    view = asked if (asked := request.query_params.get("as", "")) in _VIEWS else "schedule"
    try:
        listing = _listing(record.trace.apply(task.workload), task, view)
    except Error as error:  # A record of a failed build is worth seeing all the same.
        listing = str(error)
    counters = records.counters(task.id).get(record.id)
    return {
        "task": task,
        "record": record,
        "counters": counters,
        "views": _VIEWS,
        "view": view,
        "listing": listing,
    }


def _listing(schedule: Schedule, task: StoredTask, view: str) -> str:
    match view:
        case "schedule":
            return str(schedule)
        case "trace":
            return str(schedule.trace)
        case "loops":
            return str(lower(schedule))
    return build(schedule, task.target, threads=task.threads).source(view).expandtabs()


def _number(request: Request) -> int:
    return int(min(request.path_params["number"], 2**62))  # SQLite takes no more.
