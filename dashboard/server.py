"""The dashboard's routes, and its web server."""

import secrets
import socket
from collections.abc import Callable
from pathlib import Path

import jinja2
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.templating import Jinja2Templates

from ..rpc import Client
from ..rpc.transport import address as addresses
from ..runtime.errors import ArgumentError
from ..tuner import units
from .guard import Guard
from .live import LivePage

_FOLDER = Path(__file__).parent
_MESSAGE_BYTES = 1024


def serve(listen: str, client: Client | None, db: Path | None, on_ready: Callable[[str], object]) -> None:
    """Serve until a signal arrives. `on_ready` gets the URL."""
    with _listener(listen) as listener:
        secret = secrets.token_urlsafe(24)
        routes = _routes(f"/{secret}/", client, db)
        config = uvicorn.Config(
            Guard(Starlette(routes=[Mount(f"/{secret}", routes=routes)]), secret),
            ws="websockets-sansio",
            ws_max_size=_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            lifespan="off",
            proxy_headers=False,
            # Its lines would repeat the secret.
            access_log=False,
            log_level="error",
            timeout_graceful_shutdown=2,
        )
        config.load()
        on_ready(f"http://{addresses.join(*listener.getsockname()[:2])}/{secret}/")
        uvicorn.Server(config).run([listener])


def _listener(listen: str) -> socket.socket:
    host, port = addresses.split(listen)
    if not addresses.is_local(addresses.join(host, port)):
        raise ArgumentError(
            f"the page acts with your credentials and has no TLS, so it listens only on loopback, "
            f"not {listen}. From another machine, forward its port: ssh -L {port}:127.0.0.1:{port} HOST"
        )
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ArgumentError(f"cannot listen on {listen}: {error.strerror}") from None


def _routes(root: str, client: Client | None, db: Path | None) -> list[BaseRoute]:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=units.template_text,
    )
    environment.globals.update(root=root, tracker=client and client.address, db=db, units=units)
    templates = Jinja2Templates(env=environment)

    def home(request: Request) -> Response:
        return (
            templates.TemplateResponse(request, "lab.html") if client else RedirectResponse(f"{root}records")
        )

    routes: list[BaseRoute] = [Route("/", home), Mount("/static", StaticFiles(directory=_FOLDER / "static"))]
    if db:
        from .records import RecordPages  # It loads the compiler, which a lab's page does without.

        routes += RecordPages(db, templates).routes()
    if client:
        routes += LivePage(client).routes()
    return routes
