"""Generate the Python stubs of proto/*.proto. With --check, fail if the committed ones differ."""

import argparse
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

PROTO = Path(__file__).resolve().parent.parent / "proto"


def generate() -> dict[str, str]:
    """The text of each stub, by file name."""
    plugins = Path(sysconfig.get_path("scripts"))
    with tempfile.TemporaryDirectory() as folder:
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "-Ikernelfarm/proto=."]
        messages = [f"--python_out={folder}", f"--mypy_out=quiet:{folder}"]
        messages += [f"--plugin=protoc-gen-mypy={plugins / 'protoc-gen-mypy'}"]
        service = [f"--grpc_python_out={folder}", f"--mypy_grpc_out=quiet:{folder}"]
        service += [f"--plugin=protoc-gen-mypy_grpc={plugins / 'protoc-gen-mypy_grpc'}"]
        sources = [f"kernelfarm/proto/{source.name}" for source in sorted(PROTO.glob("*.proto"))]
        subprocess.run([*protoc, *messages, *sources], cwd=PROTO, check=True)
        subprocess.run([*protoc, *service, "kernelfarm/proto/tracker.proto"], cwd=PROTO, check=True)
        return {stub.name: stub.read_text() for stub in Path(folder).rglob("*_pb2*")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    stubs = generate()
    committed = {stub.name: stub.read_text() for stub in PROTO.glob("*_pb2*")}
    stale = sorted(name for name in stubs | committed if stubs.get(name) != committed.get(name))
    if check and stale:
        sys.exit(f"Out of date in proto/: {', '.join(stale)}. Run scripts/generate_stubs.py.")
    for name in stale:
        if name in stubs:
            (PROTO / name).write_text(stubs[name])
        else:
            (PROTO / name).unlink()


if __name__ == "__main__":
    main()
