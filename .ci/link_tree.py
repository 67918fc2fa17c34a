"""Lay the source out as it is when installed, from links. Usage: link_tree.py FOLDER"""

import shutil
import sys
import tomllib
from pathlib import Path

root = Path(__file__).resolve().parent.parent
tree = Path(sys.argv[1])
packages = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]

shutil.rmtree(tree, ignore_errors=True)
for package, folder in packages.items():
    shutil.copytree(
        root / folder,
        tree.joinpath(*package.split(".")),
        ignore=shutil.ignore_patterns("__pycache__"),
        copy_function=lambda source, link: Path(link).symlink_to(source),
    )
