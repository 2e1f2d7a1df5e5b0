"""Which parts may import and touch which."""

import ast
import functools
import graphlib
import tomllib
from pathlib import Path

import jaxhooks as jh

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "jaxhooks"
# Each module or folder imports only from those before it. `jaxhooks` stands for the public names.
LAYERS = """errors extras checks patterns goal redaction config escaping log notices background
    ties trees narrowing exact_json population.members population.parentage population.groups
    jaxprs modes refs devices cluster workdir summaries checkpointing reader reports data
    programs protocol population engine forks debug steps old_pickles evaluation serving hooks
    training loop debug.past debug.questions jaxhooks cli __main__
    """.split()  # noqa: SIM905


@functools.cache
def nodes(path, kind):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kind)]


def imports(path):
    """All of them, also those in functions, under TYPE_CHECKING and by `import_module`."""
    for node in nodes(path, ast.Import | ast.ImportFrom):
        package = f"{node.module or ''}." if isinstance(node, ast.ImportFrom) else ""
        if getattr(node, "level", 0):
            package = f"{module_of(path.parent)}.{package}".replace("..", ".")
        yield from (package + alias.name for alias in node.names)
    for call in nodes(path, ast.Call):
        if getattr(call.func, "attr", None) == "import_module":
            yield from (name.value for name in call.args if isinstance(name, ast.Constant))


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def importers(module, folder=SOURCE):
    return {
        path.relative_to(folder).as_posix()
        for path in folder.rglob("*.py")
        if any(f"{name}.".startswith(f"{module}.") for name in imports(path))
    }


def sources():
    return [*SOURCE.rglob("*.py"), *(ROOT / "tpu").glob("*.py")]


def layer_of(name):
    """The layer of a module, or of a name that is imported from one."""
    parts = name.split(".")[1:3]
    if ".".join(parts) in LAYERS:
        return ".".join(parts)
    public = {"": jh.__all__, "debug": jh.debug.__all__}.get(".".join(parts[:-1]), ())
    return "jaxhooks" if not parts or parts[-1] in public else parts[0]


def test_no_import_runs_upward():
    upward = []
    for path in SOURCE.rglob("*.py"):
        own = layer_of(module_of(path))
        assert own in LAYERS, f"Give {own} its place in LAYERS."
        allowed = LAYERS[: LAYERS.index(own) + 1]
        ours = [name for name in imports(path) if name.split(".")[0] == "jaxhooks"]
        upward += [(module_of(path), name) for name in ours if layer_of(name) not in allowed]
    assert upward == []


def test_no_module_is_in_an_import_cycle():
    paths = {module_of(path): path for path in sources()}
    graph = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports(path)}
        for module, path in paths.items()
    }
    assert "jaxhooks.engine.trainer" in graph["jaxhooks.engine.session"]
    graphlib.TopologicalSorter(graph).prepare()  # raises, and names the cycle


def test_orbax_and_private_jax_each_stay_in_one_place():
    assert importers("orbax") == {"checkpointing/arrays.py"}
    private = {"cluster/coordinator.py", "devices/cuda_graphs.py", "devices/mesh.py"}
    assert importers("jax._src") == private


def test_the_launcher_imports_no_jax():
    assert importers("jax", ROOT / "tpu") == importers("jaxhooks", ROOT / "tpu") == set()


def users_of(*attributes):
    return {
        path.stem
        for path in sources()
        if any(node.attr in attributes for node in nodes(path, ast.Attribute))
    }


def test_the_engine_stays_small():
    assert len([path for path in SOURCE.glob("engine/*.py") if path.stem != "__init__"]) <= 14
    assert len((SOURCE / "engine/trainer.py").read_text().splitlines()) < 500


def test_the_trainer_knows_nothing_of_members_and_has_no_subclass():
    text = (SOURCE / "engine/trainer.py").read_text().lower()
    assert "member" not in text and "population" not in text
    classes = [node for path in sources() for node in nodes(path, ast.ClassDef)]
    assert [node.name for node in classes if "Trainer" in map(ast.unparse, node.bases)] == []


def test_only_those_that_take_its_turns_hold_the_trainer():
    drivers = {"engine/session.py", "loop.py", "debug/past/rerunning.py"}
    assert importers("jaxhooks.engine.trainer") == drivers


def test_only_the_engine_and_a_loop_make_processes_agree():
    assert users_of("agree") <= {"loop", *(path.stem for path in SOURCE.glob("engine/*.py"))}


def test_no_part_of_the_engine_assigns_to_anothers_attributes():
    for path in [
        *SOURCE.glob("engine/*.py"),
        *SOURCE.glob("programs/*.py"),
        SOURCE / "loop.py",
    ]:
        owners = {
            ast.unparse(node.value)
            for node in nodes(path, ast.Attribute)
            if isinstance(node.ctx, ast.Store)
        }
        assert owners <= {"self", "agenda", "both", "interrupt", "session"}, path  # made there


def test_no_module_has_the_name_of_a_public_function():
    # Importing such a module would replace the function.
    for package, folder in ((jh, SOURCE), (jh.debug, SOURCE / "debug")):
        assert {path.stem for path in folder.iterdir()} & set(package.__all__) <= {"debug"}


def test_only_jaxprs_walks_over_a_jaxpr():
    walks = {"eqns", "subjaxprs", "jaxprs_in_params", "dce_jaxpr"}
    walkers = {
        path.relative_to(SOURCE).parts[0]
        for path in SOURCE.rglob("*.py")
        if any(node.attr in walks for node in nodes(path, ast.Attribute))
        or any(name.rpartition(".")[2] in walks for name in imports(path))
    }
    assert walkers == {"jaxprs"}


def test_a_wheel_gets_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert {*listed} - {"jaxhooks_tpu"} == {*map(module_of, SOURCE.rglob("__init__.py"))}
