"""The rules of docs/architecture.md."""

import ast
import re
from collections import Counter
from pathlib import Path

import lightning_xai

ROOT = Path(lightning_xai.__file__).parent
TREES = {path.relative_to(ROOT): ast.parse(path.read_bytes()) for path in ROOT.rglob("*.py")}
LAYERS = [
    "__main__",
    "cli testing",
    "models data",
    "api",
    "audits",
    "trainer",
    "engine",
    "detect",
    "explainers shifts",
    "tasks modalities",
    "reporting",
    "core",
    "metrics",
]
DEPTH = {folder: depth for depth, layer in enumerate(LAYERS) for folder in layer.split()}


def folder_of(path):
    return Path(path.parts[0]).stem


def nodes(*kinds):
    """Wherever they stand, so also inside functions and under `TYPE_CHECKING`."""
    return [
        (path, node) for path, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, kinds)
    ]


IMPORTS = [
    (
        path,
        f"{'.' * node.level}{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name,
    )
    for path, node in nodes(ast.Import, ast.ImportFrom)
    for alias in node.names
]


def test_folders_import_only_downwards():
    assert [name for _, name in IMPORTS if name.startswith(".")] == []
    ours = {
        (folder_of(path), name.split(".")[1]) for path, name in IMPORTS if name.startswith("lightning_xai.")
    }
    assert {(user, used) for user, used in ours if user != used and DEPTH[used] <= DEPTH[user]} == set()


def test_no_audit_imports_another():
    shared = {"__init__", "base", "defaults", "figures", "sentences"}
    audits = {Path(*path.parts[:2]).stem for path in TREES if path.parts[0] == "audits"} - shared
    used = {(path, name.split(".")[2]) for path, name in IMPORTS if name.startswith("lightning_xai.audits.")}
    users = {path for path, audit in used if audit in audits and Path(*path.parts[:2]).stem != audit}
    assert {path.as_posix() for path in users} == {"api.py", "audits/defaults.py"}


def test_shared_code_names_no_audit_and_none_of_their_stats():
    names = (
        r"AttributionDrift|SoftStability|SurrogateFidelity|SanityChecks|EarlyWarning|p_value|failed_sanity"
    )
    shared = [path for path in TREES if DEPTH.get(folder_of(path), 0) > DEPTH["audits"]]
    assert [path for path in shared if re.search(rf"\b({names})\b", ast.unparse(TREES[path]))] == []


def test_only_detection_knows_the_tasks_and_modalities():
    """`explain`, `certify` and `Smoothed` name a task too: the one that they take a single output to have."""
    users = {
        path for path, name in IMPORTS if name.startswith(("lightning_xai.tasks", "lightning_xai.modalities"))
    }
    others = {path.as_posix() for path in users if folder_of(path) not in ("detect", "tasks", "modalities")}
    assert others == {"api.py", "engine/batch.py", "audits/stability/smoothed.py"}


def test_other_libraries_private_names_are_used_in_one_module():
    own = {node.name for _, node in nodes(ast.FunctionDef, ast.ClassDef)} | {"_replace", "_asdict", "_fields"}
    stored = [
        (path, node) for path, node in nodes(ast.Attribute, ast.Name) if isinstance(node.ctx, ast.Store)
    ]
    own |= {getattr(node, "attr", None) or node.id for path, node in stored if path.name != "private.py"}
    used = [(path, node.attr) for path, node in nodes(ast.Attribute)]
    used += [(path, part) for path, name in IMPORTS for part in name.split(".")]
    calls = [(path, call) for path, call in nodes(ast.Call) if ast.unparse(call.func).endswith("attr")]
    used += [(path, str(getattr(arg, "value", ""))) for path, call in calls for arg in call.args[1:2]]
    foreign = {path.as_posix() for path, name in used if re.match("_[a-zA-Z]", name) and name not in own}
    assert foreign == {"core/private.py"}
    assert [path for path, name in IMPORTS if "mock" in name] == []


def test_no_type_name_has_two_meanings():
    names = [node.name for _, node in nodes(ast.ClassDef)]
    aliases = [
        node.targets[0] for tree in TREES.values() for node in tree.body if isinstance(node, ast.Assign)
    ]
    names += [name for alias in aliases if re.fullmatch("([A-Z][a-z]+)+", name := ast.unparse(alias))]
    assert [name for name, count in Counter(names).items() if count > 1] == []


def test_tests_mirror_the_source_and_share_only_their_support():
    tests = Path(__file__).parent
    folders = {path.parent.name for path in tests.glob("*/test_*.py")}
    assert folders == {path.parts[0] for path in TREES if path.parts[1:]}
    sharing = re.compile(r"^\s*(from|import) tests\.(?!support)", re.MULTILINE)
    assert [path for path in tests.rglob("*.py") if sharing.search(path.read_text("utf-8"))] == []


def test_every_folder_goes_into_the_wheel():
    listed = (ROOT.parent / "pyproject.toml").read_text("utf-8")
    packages = {".".join(("lightning_xai", *path.parent.parts)) for path in TREES}
    assert [package for package in packages if f'"{package}",' not in listed] == []
