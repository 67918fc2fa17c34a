"""Checking that clients will accept a tracker's certificate, while its owner is there to be told."""

import ipaddress
import ssl
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.x509.oid import NameOID

from ..runtime.errors import ArgumentError


def read_certificates(path: Path) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(path.read_bytes())
    except OSError as error:
        raise ArgumentError(f"cannot read the certificate {path}: {error.strerror}.") from None
    except ValueError:
        raise ArgumentError(f"{path} is not a certificate in PEM form.") from None


def check_certificate(path: Path, private_key: Path, host: str, trusted: str) -> None:
    """`host` is the name that clients expect. `trusted` is PEM, and empty for the public authorities."""
    chain = read_certificates(path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(path, private_key, password="")
    except OSError as error:
        message = f"{path} and {private_key} must be a PEM certificate and its unencrypted key: {error}"
        raise ArgumentError(message) from None
    names = _names_in(chain[0])
    if not any(_matches(name, host) for name in names):
        raise ArgumentError(
            f"the certificate {path} is for {', '.join(names) or 'no host'}, so those who dial {host} would "
            "refuse it. Use a certificate that names the host in the lab's address."
        )
    roots = x509.load_pem_x509_certificates(trusted.encode()) if trusted else []
    signers = _path_to_root(chain, roots)
    if roots and signers[-1] not in roots:
        raise ArgumentError(
            f"the certificate {path} is not signed by the authority that the lab's credentials trust. "
            "If an intermediate authority signed it, append that one's certificate to the file."
        )
    # A client may reach a public authority by another path than the one that the file holds.
    for each in signers if roots else signers[:1]:
        if fault := _fault_in_dates(each):
            subject = "" if each is chain[0] else f"the authority {each.subject.rfc4514_string()} of "
            raise ArgumentError(
                f"{subject}the certificate {path} {fault}, and this machine's clock says "
                f"{_text(datetime.now(UTC))}. Replace the certificate, or set the clock."
            )


def _names_in(certificate: x509.Certificate) -> list[str]:
    """As in gRPC, the common name counts only where there are no alternative names."""
    with suppress(x509.ExtensionNotFound):
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        return [
            *names.get_values_for_type(x509.DNSName),
            *map(str, names.get_values_for_type(x509.IPAddress)),
        ]
    common = (str(each.value) for each in certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME))
    return [name for name in common if _as_address(name) is None]


def _matches(name: str, host: str) -> bool:
    if address := _as_address(host):
        return address == _as_address(name)
    name, host = name.lower().removesuffix("."), host.lower().removesuffix(".")
    domain = host.partition(".")[2]
    return name == host or ("." in domain and name == f"*.{domain}")


def _as_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(text.partition("%")[0])
    return None


def _path_to_root(
    chain: Sequence[x509.Certificate], roots: Sequence[x509.Certificate]
) -> list[x509.Certificate]:
    """The first certificate, its signer and so on, for as long as signers are found."""
    path = [chain[0]]
    # An authority that has been renewed may be there twice, and a client takes the one that is in date.
    candidates = sorted([*roots, *chain], key=lambda each: bool(_fault_in_dates(each)))
    while path[-1] not in roots:
        signer = next((each for each in candidates if each not in path and _signed(each, path[-1])), None)
        if signer is None:
            break
        path.append(signer)
    return path


def _signed(signer: x509.Certificate, certificate: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(signer)
    except InvalidSignature:
        return False
    except (ValueError, TypeError, UnsupportedAlgorithm):  # Other names, or an algorithm that is not known.
        return certificate.issuer == signer.subject
    return True


def _fault_in_dates(certificate: x509.Certificate) -> str | None:
    start, end, now = certificate.not_valid_before_utc, certificate.not_valid_after_utc, datetime.now(UTC)
    if now < start:
        return f"is not yet valid: it starts on {_text(start)}"
    return f"expired on {_text(end)}" if now > end else None


def _text(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M} UTC"
