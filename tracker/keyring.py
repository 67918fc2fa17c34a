"""A lab's folder: its certificate, and the digests of the tokens that it has issued.

A running tracker reads it again whenever it changes.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import logging
import math
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import Any

from ..rpc.transport.address import split
from ..rpc.transport.credentials import Credentials, write_private
from ..rpc.transport.text import check_name
from ..runtime.errors import ArgumentError, AuthError, suggest

log = logging.getLogger(__name__)

FILE_NAME = "lab.json"
# Version 2 gave tokens limits. A lab that uses none is written as version 1, which every release reads.
FORMAT_VERSION = 2
_LATEST_EXPIRY = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


class Role(StrEnum):
    DEVICE = "device"
    CLIENT = "client"
    ADMIN = "admin"


@dataclass(frozen=True)
class Token:
    name: str
    role: Role
    # A token is 256 random bits, so a plain hash is as hard to reverse as the token is to guess.
    sha256: str
    revoked: bool = False
    # In Unix time.
    expires: float | None = None
    # The keys that it is limited to, if it is.
    keys: tuple[str, ...] = ()

    @property
    def is_limited(self) -> bool:
        return self.expires is not None or bool(self.keys)

    @property
    def has_expired(self) -> bool:
        return self.expires is not None and time.time() >= self.expires

    @property
    def expiry(self) -> str:
        assert self.expires is not None
        return f"{datetime.fromtimestamp(self.expires, UTC):%Y-%m-%d %H:%M:%S} UTC"

    def encode(self) -> dict[str, Any]:
        omitted = () if self.is_limited else ("expires", "keys")
        return {name: value for name, value in asdict(self).items() if name not in omitted}

    @staticmethod
    def decode(fields: dict[str, Any]) -> Token:
        token = Token(**fields)
        if isinstance(token.keys, str) or not all(isinstance(key, str) for key in token.keys):
            raise ValueError(f"the keys of {token.name} are not a list of names")
        if token.expires is not None and not 0 <= token.expires <= _LATEST_EXPIRY:
            raise ValueError(f"the expiry of {token.name} is not a time")
        return replace(token, role=Role(token.role), keys=tuple(token.keys))


@dataclass(frozen=True)
class Lab:
    # These three go into every credentials file.
    tracker: str
    authority: str
    server_name: str
    # Paths, from the lab's folder unless they are absolute.
    certificate: str
    private_key: str
    tokens: tuple[Token, ...] = ()

    def save(self, folder: Path) -> None:
        version = FORMAT_VERSION if any(token.is_limited for token in self.tokens) else 1
        fields = {"version": version, **asdict(self), "tokens": [token.encode() for token in self.tokens]}
        write_private(folder / FILE_NAME, json.dumps(fields, indent=2))

    @staticmethod
    def load(folder: Path) -> Lab:
        path = folder / FILE_NAME
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields.pop("version")) > FORMAT_VERSION:
                raise AuthError(f"{path} is from a later kernelfarm (format {version}). Upgrade this one.")
            tokens = tuple(map(Token.decode, fields.pop("tokens")))
            return Lab(**fields, tokens=tokens)
        except OSError as error:
            raise AuthError(f"cannot read {path}: {error.strerror}. `kernelfarm lab` makes one.") from None
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            cause = f"it has no field {error}" if isinstance(error, KeyError) else error
            raise AuthError(f"{path} is damaged ({cause}). Restore it from a copy.") from None


def issue(
    folder: Path,
    name: str,
    role: Role,
    output: Path,
    *,
    expires: float | None = None,
    keys: Sequence[str] = (),
) -> Token:
    """Make a token, and write it to a credentials file, which is the only place it is kept."""
    check_name("token's name", name)
    for key in keys:
        check_name("key", key)
    if expires is not None and not time.time() < expires <= _LATEST_EXPIRY:
        raise ArgumentError("a token must expire in the future, and before the year 9999")
    with locked(folder):
        lab = Lab.load(folder)
        if any(token.name == name and not (token.revoked or token.has_expired) for token in lab.tokens):
            raise ArgumentError(
                f"the lab already has a token named {name}. Revoke it, or choose another name."
            )
        if output.exists():
            raise ArgumentError(f"{output} already exists, and may hold the only copy of a token")
        secret = secrets.token_urlsafe(32)
        Credentials(lab.tracker, secret, lab.authority, lab.server_name).save(output)
        issued = Token(name, role, _digest(secret), expires=expires, keys=tuple(dict.fromkeys(keys)))
        try:
            replace(lab, tokens=(*lab.tokens, issued)).save(folder)
        except ArgumentError as error:
            output.unlink()  # Its token would open nothing, and the file would block the next attempt.
            raise ArgumentError(f"{error} No token was issued.") from None
    return issued


def revoke(folder: Path, name: str) -> None:
    with locked(folder):
        lab = Lab.load(folder)
        if name not in (names := {token.name for token in lab.tokens}):
            raise ArgumentError(f"the lab has no token named {name}. {suggest(name, names)}")
        # It loses its limits, so that revoking every limited token makes the file fit for an older tracker.
        tokens = tuple(
            Token(name, token.role, token.sha256, revoked=True) if token.name == name else token
            for token in lab.tokens
        )
        try:
            replace(lab, tokens=tokens).save(folder)
        except ArgumentError as error:
            raise ArgumentError(
                f"{error} The token {name} is not revoked, and still works. Mend that, and revoke it again."
            ) from None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """A write lock on a lab's folder: another writer that stored a stale copy would undo a revocation."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise AuthError(
            f"cannot open the lab {folder}: {error.strerror}. `kernelfarm lab` makes one."
        ) from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


class Keyring:
    """A running tracker's view of its lab's folder."""

    def __init__(self, folder: Path):
        self._folder = folder
        self._stamp = self._read_stamp()
        self._load()

    def key_pair(self) -> tuple[bytes, bytes]:
        """The private key and the certificate, unless those who hold the lab's tokens would refuse it."""
        from .certificates import check_certificate  # It takes a while to import, and only this needs it.

        lab = self._lab
        key, certificate = self._folder / lab.private_key, self._folder / lab.certificate
        check_certificate(certificate, key, lab.server_name or split(lab.tracker)[0], lab.authority)
        return key.read_bytes(), certificate.read_bytes()

    def find(self, secret: str) -> Token | None:
        return self._tokens.get(_digest(secret))

    def is_listed(self, token: Token) -> bool:
        return self._tokens.get(token.sha256) == token

    def refresh(self) -> bool:
        """Read the file again if it has changed. Says whether it had, or a token has expired since."""
        has_expired = time.time() >= self._next_expiry
        if has_expired:
            self._await_expiry()
        stamp = self._read_stamp()
        if stamp == self._stamp:
            return has_expired
        self._stamp = stamp
        try:
            self._load()
        except AuthError as error:
            log.error("%s The tokens read before stay in force.", error)
        return True

    def _load(self) -> None:
        self._lab = Lab.load(self._folder)
        self._tokens = {token.sha256: token for token in self._lab.tokens}
        self._await_expiry()

    def _await_expiry(self) -> None:
        ahead = (token.expires for token in self._lab.tokens if token.expires and not token.has_expired)
        self._next_expiry = min(ahead, default=math.inf)

    def _read_stamp(self) -> tuple[int, int, int] | None:
        try:
            status = (self._folder / FILE_NAME).stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size
