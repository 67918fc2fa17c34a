"""Install a revision from git history beside the working tree, to compare the two. Nothing is downloaded."""

import io
import shutil
import site
import subprocess
import sysconfig
import tarfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def install_revision(revision: str, folder: Path) -> Path:
    """Unpack a revision into `folder/source`, and return a Python whose `kernelfarm` is that revision."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", revision], capture_output=True)
    if archive.returncode:
        raise SystemExit(
            f"cannot read revision {revision}: {archive.stderr.decode().strip()}\n"
            "If this clone is shallow, run `git fetch --unshallow`."
        )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)  # Python has it from 3.11.4.
        files.extractall(folder / "source")
    return install_source(folder / "source", folder)


def install_source(source: Path, folder: Path) -> Path:
    """Make a virtual environment with a copy of `source` and our own dependencies, and return its Python.

    Setting PYTHONPATH would not do: an editable install would supply any module that the copy lacks.
    """
    environment = folder / "venv"
    venv.create(environment, symlinks=True)
    library = Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))
    # Python does not read the .pth files of a folder that is added this way, so the editable install is out.
    (library / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    packages = tomllib.loads((source / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    for package, path in packages.items():
        shutil.copytree(
            source / path, library.joinpath(*package.split(".")), ignore=shutil.ignore_patterns("__pycache__")
        )
    return environment / "bin" / "python"
