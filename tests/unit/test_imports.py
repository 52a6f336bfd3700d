"""Which part of Feedline may import what."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ROLES = ("protocol", "producer", "broker", "consumer")
OPTIONAL = {"torch", "jax", "tensorflow", "keras", "ray", "PIL", "cv2", "pyarrow", "h5py", "scipy", "prometheus_client"}


def imports(*folders):
    """Each file, with each module that it imports anywhere."""
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        file = path.resolve().relative_to(ROOT.resolve()).as_posix()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                yield from ((file, f"{node.module}.{alias.name}") for alias in node.names)


def importers(*libraries):
    return {file for file, module in imports(*ROLES, "feedline") if module.partition(".")[0] in libraries}


@pytest.mark.parametrize("role", ROLES)
def test_a_role_imports_only_itself_and_protocol(role):
    ours = [(file, module) for file, module in imports(role) if module.partition(".")[0] == "feedline"]
    allowed = (f"feedline.{role}.", "feedline.protocol.")
    assert ours and [(file, module) for file, module in ours if not module.startswith(allowed)] == []


def test_one_file_has_the_sockets_and_one_the_pickler():
    assert importers("zmq") == {"protocol/link.py"}
    assert importers("pickle", "cloudpickle", "dill", "shelve") == {"producer/loading.py"}


@pytest.mark.parametrize(
    ("code", "also_absent"),
    [
        ("import feedline", {"numpy", "zmq", "rich"}),
        ("import feedline as fl; list(fl.load(fl.indexed([1, 2]).batch(2), workers=0)); fl.subscribe", {"rich"}),
        ("import feedline.cli", {"rich"}),
        ("import feedline.producer.zygote", {"zmq", "rich"}),
    ],
)
def test_large_libraries_load_on_first_use(code, also_absent):
    loaded = subprocess.check_output([sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True)
    assert "feedline" in loaded.split()
    assert set(loaded.split()) & (OPTIONAL | also_absent) == set()
