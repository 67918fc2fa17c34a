"""Each test runs once for each release, which is installed from git history. `make check-release` runs them.

The files in `programs/` use only what a release promises, so both its Python and today's can run them.
"""

import json
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest
from revisions import install_revision

HERE = Path(__file__).parent
RELEASES = tomllib.loads((HERE / "releases.toml").read_text())


@dataclass(frozen=True)
class Installation:
    python: Path

    @property
    def command(self):
        return [self.python, "-m", "kernelfarm"]

    def kernelfarm(self, *arguments, folder=None):
        return _output([*self.command, *arguments], folder)

    def run(self, program, *arguments):
        """Run one of `programs/`, and return the JSON that it prints, if any."""
        return json.loads(_output([self.python, HERE / "programs" / program, *arguments]) or "null")


def _output(command, folder=None):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=folder, timeout=170)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="session", params=RELEASES)
def release(request):
    return RELEASES[request.param]


@pytest.fixture(scope="session")
def released(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    python = install_revision(release["commit"], folder)
    # If today's code stood in for the release, every comparison would pass.
    assert _output([python, "-c", "import kernelfarm; print(kernelfarm.__file__)"]).startswith(str(folder))
    return Installation(python)


@pytest.fixture(scope="session")
def today():
    return Installation(Path(sys.executable))
