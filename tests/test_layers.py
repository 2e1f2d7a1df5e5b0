"""Which parts may import which."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = ["cli", "training", "serving", "hooks", "debug", "engine", "devices", "storage"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def importers(module, folder="jaxhooks"):
    return {
        path.relative_to(ROOT / folder).as_posix()
        for path in (ROOT / folder).rglob("*.py")
        if any(f"{name}.".startswith(f"{module}.") for name in imports(path))
    }


def test_a_folder_imports_only_from_those_below_it():
    for place, layer in enumerate(LAYERS):
        folders = {path.split("/")[0] for path in importers(f"jaxhooks.{layer}")}
        assert folders <= {*LAYERS[: place + 1], "__main__.py"}, layer


def test_orbax_tensorboardx_and_private_jax_each_stay_in_one_place():
    assert {path.split("/")[0] for path in importers("orbax")} == {"storage"}
    assert importers("tensorboardX") == {"storage/events.py"}
    assert importers("jax._src") == {"devices/store.py"}


def test_the_launcher_imports_no_jax():
    assert importers("jax", "tpu") == importers("jaxhooks", "tpu") == set()
