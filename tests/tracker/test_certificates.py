"""A lab that uses a certificate of its own."""

import ipaddress
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import grpc
import kernelfarm as kf
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from kernelfarm.tracker.founding import found_lab
from support.lab import KERNELFARM, Lab, Processes, eventually, kernelfarm

PEM, DAY = serialization.Encoding.PEM, 86400


class Certificate:
    """One for a host or, with no host, an authority's. `dates` are seconds from now."""

    def __init__(self, path, host=None, signer=None, dates=(-DAY, DAY)):
        self.path, self.key_path = path, path.with_suffix(".key")
        self.key = ec.generate_private_key(ec.SECP256R1())
        self.name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, path.stem)])
        signer = signer or self
        start, end = (datetime.now(UTC) + timedelta(seconds=each) for each in dates)
        builder = x509.CertificateBuilder(signer.name, self.name, self.key.public_key(), 1, start, end)
        extension = x509.BasicConstraints(True, None)
        if host:
            name = x509.IPAddress(ipaddress.ip_address(host)) if host[-1].isdigit() else x509.DNSName(host)
            extension = x509.SubjectAlternativeName([name])
        signed = builder.add_extension(extension, critical=False).sign(signer.key, hashes.SHA256())
        path.write_bytes(signed.public_bytes(PEM))
        self.key_path.write_bytes(
            self.key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )

    def found_lab(self, host, authority=None):
        folder, trusted = self.path.parent / "lab", authority and authority.path
        found_lab(folder, f"{host}:1", certificate=self.path, private_key=self.key_path, authority=trusted)
        return folder


@pytest.fixture
def authority(tmp_path):
    return Certificate(tmp_path / "authority.pem")


def test_a_certificate_from_a_private_authority_works(tmp_path, authority):
    middle = Certificate(tmp_path / "middle.pem", signer=authority)
    leaf = Certificate(tmp_path / "leaf.pem", "localhost", middle)
    with pytest.raises(kf.ArgumentError, match="its unencrypted key"):
        found_lab(tmp_path / "lab", "localhost:1", certificate=authority.path, private_key=leaf.key_path)
    with pytest.raises(kf.ArgumentError, match="not signed by the authority"):
        leaf.found_lab("localhost", authority)
    leaf.path.write_bytes(leaf.path.read_bytes() + middle.path.read_bytes())
    with Lab(tmp_path, credentials=leaf.found_lab("localhost", authority), host="localhost") as lab:
        assert lab.client.status().devices == ()
        with pytest.raises(kf.AuthError, match="certificate"):
            kf.connect(
                lab.address.replace("localhost", "127.0.0.1"), credentials=tmp_path / "lab/client.json"
            )


@pytest.mark.parametrize(
    ("name", "host", "fits"),
    [
        ("Lab.Example.invalid", "lab.example.invalid", True),
        ("*.example.invalid", "lab.example.invalid", True),
        ("*.example.invalid", "a.lab.example.invalid", False),
        ("127.0.0.1", "127.0.0.1", True),
        ("::1", "[0::1]", True),
        ("localhost", "127.0.0.1", False),
    ],
)
def test_a_certificate_must_name_the_host(tmp_path, name, host, fits):
    certificate = Certificate(tmp_path / "leaf.pem", name)
    if fits:
        assert (certificate.found_lab(host) / "client.json").exists()
    else:
        with pytest.raises(kf.ArgumentError, match=f"those who dial {host} would refuse it"):
            certificate.found_lab(host)


@pytest.mark.parametrize(
    ("host", "dates", "message"),
    [
        ("localhost", (-2 * DAY, -DAY), "expired on"),
        ("localhost", (DAY, 2 * DAY), "is not yet valid"),
        ("other.invalid", (-DAY, DAY), "is for other.invalid"),
    ],
)
def test_setting_up_refuses_what_clients_would(tmp_path, authority, host, dates, message):
    folder = Certificate(tmp_path / "leaf.pem", "localhost", authority).found_lab("localhost", authority)
    folder = folder.rename(tmp_path / "earlier")
    with pytest.raises(kf.ArgumentError, match=message):
        Certificate(tmp_path / "leaf.pem", host, authority, dates).found_lab("localhost", authority)
    assert not (tmp_path / "lab").exists()
    refused = kernelfarm("tracker", "--lab", folder, "--listen", "127.0.0.1:0")
    assert refused.returncode == 1 and message in refused.stderr


def test_an_expired_authority_is_refused(tmp_path):
    authority = Certificate(tmp_path / "authority.pem", dates=(-2 * DAY, -DAY))
    with pytest.raises(kf.ArgumentError, match=r"the authority CN=authority of .* expired on"):
        Certificate(tmp_path / "leaf.pem", "localhost", authority).found_lab("localhost", authority)


@pytest.mark.parametrize("dates", [(DAY, 2 * DAY), (-2 * DAY, -DAY)], ids=["early", "late"])
def test_an_agent_waits_for_its_clock_to_agree_with_the_certificate(tmp_path, authority, dates):
    folder = Certificate(tmp_path / "leaf.pem", "127.0.0.1", authority).found_lab("127.0.0.1", authority)
    # A tracker would not start with this one, which is how a good one looks to a board with a wrong clock.
    odd = Certificate(tmp_path / "odd.pem", "127.0.0.1", authority, dates)
    server = grpc.server(ThreadPoolExecutor(1))
    pair = odd.key_path.read_bytes(), odd.path.read_bytes()
    address = f"127.0.0.1:{server.add_secure_port('127.0.0.1:0', grpc.ssl_server_credentials([pair]))}"
    server.start()
    with Processes(tmp_path) as processes:
        with pytest.raises(kf.AuthError, match="Set the clock"):
            kf.connect(address, credentials=folder / "client.json")
        options = ("--tracker", address, "--credentials", folder / "device.json", "--key", "board")
        processes.spawn(*KERNELFARM, "device", *options, log="agent")
        eventually(lambda: "keeps trying" in processes.log("agent"), 60)
        time.sleep(0.3)
        assert processes.log("agent").count("Set the clock") == 1
        server.stop(0).wait()
        processes.spawn(*KERNELFARM, "tracker", "--lab", folder, "--listen", address, log="tracker")
        eventually(lambda: "is registered" in processes.log("agent"), 60)
