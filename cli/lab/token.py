"""`kernelfarm token`"""

import re
import time
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from ...tracker.keyring import Lab, Role, Token, issue
from ..lab_options import LabFolder

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 24 * 3600, "w": 7 * 24 * 3600}


def command(
    lab: LabFolder,
    name: Annotated[str | None, typer.Argument(help="Whose it is. The tracker's log shows this.")] = None,
    role: Annotated[Role, typer.Option(case_sensitive=False)] = Role.CLIENT,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The credentials file to write.")
    ] = None,
    expires: Annotated[
        str | None,
        typer.Option(metavar="WHEN", help="A lifetime such as 12h or 30d, or a date such as 2031-06-30."),
    ] = None,
    key: Annotated[list[str] | None, typer.Option(help="Limit it to this key. May be repeated.")] = None,
) -> None:
    """Issue a token, which a running tracker accepts at once. With no name, list the lab's tokens."""
    if (name, output, expires) == (None, None, None) and not key:
        for token in Lab.load(lab).tokens:
            state = "revoked" if token.revoked else "expired" if token.has_expired else "valid"
            print(f"{token.role:8}{state:9}{token.name}{_limits(token)}")
    elif name is None or output is None:
        raise typer.BadParameter("a new token needs both a name and --output")
    else:
        had_limits = any(token.is_limited for token in Lab.load(lab).tokens)
        moment = None if expires is None else _parse_moment(expires)
        token = issue(lab, name, role, output, expires=moment, keys=key or ())
        print(f"Wrote the {role} credentials of {name} to {output}{_limits(token)}.")
        if token.is_limited and not had_limits:
            print("Upgrade the lab's tracker if it predates limits: it can no longer read the lab's tokens.")


def _limits(token: Token) -> str:
    limits = [f"for {', '.join(token.keys)}"] if token.keys else []
    limits += [f"until {token.expiry}"] if token.expires else []
    return f" ({'; '.join(limits)})" if limits else ""


def _parse_moment(text: str) -> float:
    if lifetime := re.fullmatch(r"(\d+(?:\.\d+)?) *([smhdw])", text.strip().lower()):
        return time.time() + float(lifetime[1]) * _UNITS[lifetime[2]]
    try:
        return datetime.fromisoformat(text.strip().upper()).timestamp()
    except (ValueError, OverflowError):
        raise typer.BadParameter(
            f"write a lifetime such as 90s, 45m, 12h, 30d or 2w, or a date such as 2031-06-30, not {text!r}",
            param_hint="--expires",
        ) from None
