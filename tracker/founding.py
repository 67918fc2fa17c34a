"""Makes a new lab's folder: a certificate, and a first token for each role."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from ..rpc.transport import address as addresses
from ..rpc.transport.credentials import write_private
from ..runtime.errors import ArgumentError
from .certificates import check_certificate, read_certificates
from .keyring import FILE_NAME, Lab, Role, issue

# Credentials trust this one certificate and expect this name in it, so the tracker may have any address.
SERVER_NAME = "kernelfarm-tracker"
LIFETIME = timedelta(days=20 * 365)


def found_lab(
    folder: Path,
    tracker: str,
    *,
    certificate: Path | None = None,
    private_key: Path | None = None,
    authority: Path | None = None,
) -> dict[Role, Path]:
    """Returns the credentials file of each role. An existing certificate stays where it is, to be renewed."""
    tracker = addresses.join(*addresses.split(tracker))
    if folder.exists() and any(folder.iterdir()):
        raise ArgumentError(
            f"{folder} is not empty. A new lab there would lock out the holders of its tokens."
        )
    texts = {}
    if certificate and private_key:
        trusted = _trusted_for(certificate, authority)
        check_certificate(certificate, private_key, addresses.split(tracker)[0], trusted)
        lab = Lab(tracker, trusted, "", str(certificate.absolute()), str(private_key.absolute()))
    elif certificate or private_key or authority:
        raise ArgumentError("an existing certificate needs both --certificate and --private-key")
    else:
        certificate_text, key_text = _self_signed()
        lab = Lab(tracker, certificate_text, SERVER_NAME, "certificate.pem", "key.pem")
        texts = {lab.certificate: certificate_text, lab.private_key: key_text}
    files = {role: folder / f"{role}.json" for role in Role}
    try:
        for name, text in texts.items():
            write_private(folder / name, text)
        lab.save(folder)
        for role, file in files.items():
            issue(folder, role.value, role, file)
    except ArgumentError:
        # Half a lab would block the next attempt.
        for file in (*files.values(), *(folder / name for name in (*texts, FILE_NAME))):
            with suppress(OSError):
                file.unlink()
        raise
    return files


def _trusted_for(certificate: Path, authority: Path | None) -> str:
    """What clients must trust to accept an existing certificate. Empty means the public authorities."""
    roots = read_certificates(authority or certificate)
    if authority is None:
        roots = [root for root in roots if root.issuer == root.subject]
    return "".join(root.public_bytes(serialization.Encoding.PEM).decode() for root in roots)


def _self_signed() -> tuple[str, str]:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, SERVER_NAME)])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        # A board with no battery for its clock boots with a date in the past.
        .not_valid_before(datetime(1970, 1, 1, tzinfo=UTC))
        .not_valid_after(datetime.now(UTC) + LIFETIME)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    key_bytes = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem).decode(), key_bytes.decode()
