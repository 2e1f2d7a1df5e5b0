"""Which parts may import and touch which."""

import ast
import functools
import graphlib
from pathlib import Path

import jaxhooks as jh

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "jaxhooks"
# Each imports only from those before it, and from the small modules at the top.
LAYERS = """jaxprs devices cluster workdir summaries checkpointing data programs protocol engine
    debug steps evaluation serving hooks training debug.past cli""".split()  # noqa: SIM905


@functools.cache
def nodes(path, kind):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kind)]


def imports(path):
    """All of them, also those in functions and under TYPE_CHECKING."""
    for node in nodes(path, ast.Import | ast.ImportFrom):
        package = f"{node.module or ''}." if isinstance(node, ast.ImportFrom) else ""
        if getattr(node, "level", 0):
            package = f"{module_of(path.parent)}.{package}".replace("..", ".")
        yield from (package + alias.name for alias in node.names)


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


def test_a_folder_imports_only_from_those_before_it():
    assert {path.parent.name for path in SOURCE.glob("*/__init__.py")} <= set(LAYERS)
    for place, layer in enumerate(LAYERS):
        paths = (
            path.replace("debug/past", "debug.past") for path in importers(f"jaxhooks.{layer}")
        )
        users = {path.split("/")[0].removesuffix(".py") for path in paths}
        assert users <= {*LAYERS[place:], "__main__"}, layer


def test_no_module_is_in_an_import_cycle():
    paths = {module_of(path): path for path in sources()}
    graph = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports(path)}
        for module, path in paths.items()
    }
    assert "jaxhooks.engine.trainer" in graph["jaxhooks.engine.session"]
    graphlib.TopologicalSorter(graph).prepare()  # raises, and names the cycle


def test_orbax_tensorboardx_and_private_jax_each_stay_in_one_place():
    assert importers("orbax") == {"checkpointing/arrays.py"}
    assert importers("tensorboardX") == {"summaries/tensorboard.py"}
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


def test_only_the_trainer_and_its_procedures_make_processes_agree():
    procedures = {"blaming", "feeding", "replaying", "retrying"}
    assert users_of("agree") == {"agreement"}
    assert users_of("agreement") == {"assembly", "trainer", *procedures}
    assert users_of("_agree") == {"trainer", "pushed", "steered"}
    for name in procedures:
        callers = {Path(path).stem for path in importers(f"jaxhooks.engine.{name}")}
        assert callers <= {"trainer", *procedures}, name


def test_no_part_holds_the_trainer():
    assert importers("jaxhooks.engine.trainer") == {
        "engine/pushed.py",
        "engine/session.py",
        "engine/steered.py",
        "training.py",
    }


def test_no_part_of_the_engine_assigns_to_anothers_attributes():
    for path in [
        *SOURCE.glob("engine/*.py"),
        *SOURCE.glob("programs/*.py"),
        SOURCE / "training.py",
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
