import hashlib
import os
import pickle
import resource
import signal
from pathlib import Path

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.runtime.module import file as module_file
from kernelfarm.runtime.module.manifest import Kernel
from support.handwritten import mirror, mirrored

FIXTURES = Path(__file__).parents[2] / "fixtures"
A = np.arange(12, dtype="float32").reshape(3, 4)


@pytest.fixture(scope="module")
def module():
    return mirror()


def test_a_saved_module_loads(module, tmp_path):
    path = tmp_path / "my kernel é.kfm"
    module.save(path)
    loaded = kf.load(str(path))
    assert (loaded.target, loaded.kernels, loaded.source()) == (
        module.target,
        module.kernels,
        module.source(),
    )
    assert (loaded(A, A) == mirrored(A, A)).all()
    assert list(tmp_path.iterdir()) == [path]


def test_the_source_can_be_left_out(module):
    lean = kf.Module.from_bytes(module.to_bytes(source=False))
    assert (lean(A, A) == mirrored(A, A)).all()
    with pytest.raises(kf.ArgumentError, match="without its source"):
        lean.source()


def test_format_version_1_still_loads():
    stored = kf.load(FIXTURES / "module-v1.kfm")
    assert stored.target.identity == kf.Target.parse("x86-64").identity
    assert [(each.name, each.constant) for each in stored.kernels[0].inputs] == [("A", False), ("W", True)]
    if kf.Target.parse("native").triple == stored.target.triple:
        assert (stored(A, A) == mirrored(A, A)).all()


def test_any_truncation_or_changed_byte_is_caught(module):
    data = module.to_bytes()
    for position in range(len(data)):
        for damaged in (
            data[:position],
            data[:position] + bytes([data[position] ^ 4]) + data[position + 1 :],
        ):
            with pytest.raises(kf.ArgumentError):
                kf.Module.from_bytes(damaged)


def resealed(data, old, new):
    body = data[:-32].replace(old, new, 1)
    return body + hashlib.sha256(body).digest()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: b"\x7fELF" + data, "not a kernelfarm module"),
        (lambda data: data[:-10], "header promises"),
        (lambda data: data.replace(b"\r\n", b"\n"), "copied as text"),
        (lambda data: data[:8] + b"\x63" + data[9:], "version 99.*Upgrade"),
        (lambda data: resealed(data, b"[3, 4]", b"[3,-4]"), "-4 is not a size"),
        (lambda data: resealed(data, b"float32", b"float33"), "float33"),
        (lambda data: resealed(data, b'"symbol"', b'"cymbal"'), "symbol"),
    ],
)
def test_damage_is_described(module, tmp_path, damage, message):
    path = tmp_path / "kernel.kfm"
    path.write_bytes(damage(module.to_bytes()))
    with pytest.raises(kf.ArgumentError, match=rf"kernel\.kfm.*{message}"):
        kf.load(path)


def test_code_that_is_not_an_object_fails_to_load(module):
    with pytest.raises(kf.BuildError, match="cannot load"):
        kf.Module(module.target, module.kernels, b"not an object", "")(A, A)


def test_sizes_are_limited(module, monkeypatch):
    data = module.to_bytes()
    wordy = kf.Module(module.target, module.kernels, module.code, " " * 10**6).to_bytes()
    monkeypatch.setattr(module_file, "MAX_BYTES", len(wordy))
    with pytest.raises(kf.ArgumentError, match="expands"):
        kf.Module.from_bytes(wordy)
    monkeypatch.setattr(module_file, "MAX_BYTES", 1000)
    for attempt in (module.to_bytes, lambda: kf.Module.from_bytes(data)):
        with pytest.raises(kf.ArgumentError, match="larger than the limit"):
            attempt()


def test_missing_places_are_named(module, tmp_path):
    with pytest.raises(kf.ArgumentError, match=r"cannot read .*absent\.kfm"):
        kf.load(tmp_path / "absent.kfm")
    for path in (tmp_path / "absent" / "kernel.kfm", tmp_path):
        with pytest.raises(kf.ArgumentError, match="cannot write"):
            module.save(path)


def test_a_failed_save_keeps_the_old_file(module, tmp_path):
    path = tmp_path / "kernel.kfm"
    path.write_bytes(b"precious")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(kf.ArgumentError, match="too large"):
            module.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == b"precious" and list(tmp_path.iterdir()) == [path]


def test_saving_through_a_link_keeps_the_link_and_the_mode(module, tmp_path):
    real, link = tmp_path / "real.kfm", tmp_path / "link.kfm"
    real.touch(mode=0o600)
    link.symlink_to(real)
    module.save(link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600
    assert kf.load(os.fspath(real)).kernels == module.kernels


def test_the_workspace_size_keeps_its_first_name_in_attributes_files_and_pickles():
    kernel = Kernel("f", "f", (), (), common_bytes=192)
    assert kernel.shared_bytes == 192
    stored = kf.Module(kf.Target.parse("native"), (kernel,), b"", "").to_bytes()
    assert b'"shared_bytes": 192' in stored and kf.Module.from_bytes(stored).kernels == (kernel,)
    old_pickle = pickle.dumps(kernel).replace(b"common_bytes", b"shared_bytes")
    assert pickle.loads(old_pickle) == kernel
