"""Imports run one way: from the command line to the audits, to the engine, to the leaves."""

import ast
from pathlib import Path

import pytest

import lightning_xai

ABOVE_THE_ENGINE = {"cli", "models", "data", "audits"}
FORBIDDEN = {
    "audits": ABOVE_THE_ENGINE - {"audits"},
    "engine": ABOVE_THE_ENGINE,
    **dict.fromkeys(["explainers", "features", "metrics", "shifts"], ABOVE_THE_ENGINE | {"engine"}),
}


def imported_packages(path):
    """Only top-level statements count, which leaves out imports for type checking."""
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("lightning_xai"):
            yield from (f"{node.module}.{alias.name}".split(".")[1] for alias in node.names)


@pytest.mark.parametrize("package", FORBIDDEN)
def test_no_package_imports_from_one_above_it(package):
    paths = list((Path(lightning_xai.__file__).parent / package).rglob("*.py"))
    assert paths
    assert [path.name for path in paths if FORBIDDEN[package] & set(imported_packages(path))] == []


def test_every_folder_goes_into_the_wheel():
    root = Path(__file__).parents[1]
    folders = {path.parent.relative_to(root) for path in (root / "lightning_xai").rglob("*.py")}
    listed = (root / "pyproject.toml").read_text(encoding="utf-8")
    assert [folder for folder in folders if f'"{".".join(folder.parts)}",' not in listed] == []
