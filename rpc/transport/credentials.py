"""What a device or a person holds to join a lab: its address, its certificate and a token."""

from __future__ import annotations

import json
import os
import re
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from urllib.parse import quote, unquote

from ...runtime.errors import ArgumentError, AuthError
from . import address as addresses

VARIABLE = "KERNELFARM_CREDENTIALS"
FORMAT_VERSION = 1
# Beside the saved credentials. It holds the name of the file that was joined last.
_DEFAULT_FILE = "default"


@dataclass(frozen=True)
class Credentials:
    tracker: str
    token: str = field(repr=False)
    # The certificates to trust, as PEM. Empty means the public authorities.
    authority: str = field(default="", repr=False)
    # The name to expect in the tracker's certificate. Empty means the host that is dialled.
    server_name: str = ""

    def save(self, path: Path) -> None:
        write_private(path, json.dumps({"version": FORMAT_VERSION, **asdict(self)}, indent=2) + "\n")

    @staticmethod
    def load(path: Path) -> Credentials:
        try:
            content = path.expanduser().read_bytes()
        except OSError as error:
            raise AuthError(f"cannot read the credentials in {path}: {error.strerror}") from None
        return Credentials.parse(content, str(path))

    @staticmethod
    def parse(content: bytes | str, source: str) -> Credentials:
        # No message quotes the content, and no cause is chained: either could put the token in a log.
        try:
            fields = json.loads(content)
            version = fields["version"]
            if isinstance(version, int) and version > FORMAT_VERSION:
                raise AuthError(f"{source} is from a later kernelfarm (format {version}). Upgrade this one.")
            tracker, token = fields["tracker"], fields["token"]
            authority, server_name = fields["authority"], fields["server_name"]
            if re.fullmatch(r"[\w-]+", token, re.ASCII) and (tracker + authority + server_name).isascii():
                return Credentials(tracker, token, authority, server_name)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            pass
        raise AuthError(f"{source} does not hold credentials. Ask the lab's owner to run `kernelfarm token`.")


def find_credentials(address: str | None, path: str | os.PathLike[str] | None = None) -> Credentials | None:
    """Those in the given file, else in the environment, else those that `kernelfarm join` saved."""
    if path is not None:
        return Credentials.load(Path(path))
    if address is not None and address.startswith(addresses.UNIX):
        return None
    # `$(cat FILE)` keeps the byte order mark that some editors write.
    if value := os.environ.get(VARIABLE, "").strip().removeprefix("\ufeff").strip():
        # A value with a token in it is never taken for a path, which an error message would repeat.
        if value.startswith("{") or '"token"' in value:
            return Credentials.parse(value, f"${VARIABLE}")
        return Credentials.load(Path(value))
    return _joined_last() if address is None else _joined_at(address)


def save_as_default(credentials: Credentials) -> Path:
    credentials.save(path := _saved_path(credentials.tracker))
    write_private(path.with_name(_DEFAULT_FILE), path.name)
    return path


def _joined_last() -> Credentials | None:
    saved = {path.name: path for path in _saved_files()}
    try:
        path = saved.get((_saved_folder() / _DEFAULT_FILE).read_text(errors="replace").strip())
    except OSError:  # The first release's `join` named no default.
        path = saved.popitem()[1] if len(saved) == 1 else None
    return Credentials.load(path) if path else None


def _joined_at(address: str) -> Credentials | None:
    if _saved_path(address) in (files := _saved_files()):
        return Credentials.load(_saved_path(address))
    for path in files:
        with suppress(ArgumentError):  # Some other file lies there.
            if addresses.is_same(joined := unquote(path.stem), address):
                # A certificate of the lab's own names the host as it was spelt then.
                found = Credentials.load(path)
                return replace(found, server_name=found.server_name or addresses.split(joined)[0])
    return None


def _saved_files() -> list[Path]:
    try:
        return sorted(_saved_folder().glob("*.json"))
    except OSError:
        return []


def _saved_path(address: str) -> Path:
    return _saved_folder() / f"{quote(addresses.normalise(address), safe='')}.json"


def _saved_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "kernelfarm"


def write_private(path: Path, text: str) -> None:
    """Replace a file in one step with one that only its owner can read. A failure leaves it as it was."""
    try:
        _replace_privately(path, text)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}.") from None


def _replace_privately(path: Path, text: str) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, "draft")
        draft.touch(mode=0o600)
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        # If root took over a lab's file, its tracker could not read the revocation in it.
        if os.geteuid() == 0 and path.exists():
            os.chown(draft, path.stat().st_uid, -1)
        draft.replace(path)
