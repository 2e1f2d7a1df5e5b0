"""Applies a function to batches, and yields its result for each example."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxhooks import checks
from jaxhooks.data.layout import Layout, Layouts
from jaxhooks.data.sources import Source
from jaxhooks.devices.mesh import choose_mesh
from jaxhooks.programs.state import Constants
from jaxhooks.serving.batch_program import STACK, BatchProgram
from jaxhooks.serving.padding import padded_batches

_SINGLES_FIRST = 128  # a short job repays no second compilation


def predict(
    fn: Callable[[Any, Any], Any], state: Any, batches: Any, *, mesh: Mesh | None = None
) -> Iterator[Any]:
    """Lazily yields `fn(state, batch)` one row at a time, in order, as NumPy values.

    `fn` returns an array or a pytree of arrays with a row for each example. It must treat rows
    separately: a batch that the devices cannot share equally is padded with copies of its last row.
    With several processes, each gives its own batches and gets their results.

    `mesh` defaults to the one that the state is on, or else to all devices.
    """
    checks.function("fn", fn)
    if batches is None:
        raise TypeError("batches is None, so there is nothing to predict. Pass a list of batches.")
    mesh = choose_mesh(mesh, state)
    constants = Constants({"state": state}, mesh)

    def of_leaves(leaves: list[Any], batch: Any) -> Any:
        return fn(constants.skeleton.fill(leaves)["state"], batch)

    program_for = functools.cache(
        functools.partial(BatchProgram, of_leaves, mesh, constants.place())
    )
    return _examples(Source(batches, mesh), mesh, program_for)


class _Dispatch(NamedTuple):
    program: BatchProgram
    rows: int  # of each batch, less the padding
    batches: list[list[Any]]  # one or STACK, as leaves

    def start(self) -> Callable[[], Iterable[Any]]:
        """Sets the device to work. The function that it returns waits for the examples."""
        single = len(self.batches) == 1
        run = self.program.run
        outputs = run(self.batches[0]) if single else self.program.run_stack(self.batches)
        structure: Any
        leaves, structure = jax.tree.flatten(outputs)
        if not self.program.on_cpu:  # where there is nothing to copy, asking costs a dispatch
            for leaf in leaves:
                leaf.copy_to_host_async()

        def column(leaf: jax.Array) -> Iterable[Any]:
            if single:
                return _local_rows(leaf)[: self.rows]
            return itertools.chain.from_iterable(np.asarray(leaf)[:, : self.rows])

        if isinstance(outputs, jax.Array):
            return lambda: column(outputs)
        return lambda: map(structure.unflatten, zip(*map(column, leaves), strict=True))


def _examples(
    source: Source, mesh: Mesh, program_for: Callable[[Layout], BatchProgram]
) -> Iterator[Any]:
    """The device works on one dispatch while the caller takes the examples of the one before."""
    waiting: Callable[[], Iterable[Any]] = tuple
    with (
        contextlib.closing(source.open_all()) as reader,
        contextlib.closing(padded_batches(reader.iterator, mesh)) as batches,
    ):
        try:
            for dispatch in _dispatches(batches, mesh, program_for):
                following = dispatch.start()
                ready, waiting = waiting, tuple
                yield from ready()
                waiting = following
        except Exception:
            yield from waiting()  # a bad batch does not cost the results of those before it
            raise
    yield from waiting()


def _dispatches(
    batches: Iterable[tuple[Any, int]], mesh: Mesh, program_for: Callable[[Layout], BatchProgram]
) -> Iterator[_Dispatch]:
    layouts = Layouts(mesh, stack=False)
    held: list[_Dispatch] = []  # go one by one unless they fill a stack
    try:
        for number, (batch, rows) in enumerate(batches):
            leaves, layout = layouts.inspect(batch)
            single = _Dispatch(program_for(layout), rows, [leaves])
            stacks = number >= _SINGLES_FIRST and single.program.stacks
            stacks = stacks and all(type(leaf) is np.ndarray for leaf in leaves)
            if held and not (stacks and (held[0].program, held[0].rows) == (single.program, rows)):
                yield from held
                held = []
            if not stacks:
                yield single
                continue
            held.append(single)
            if len(held) == STACK:
                yield single._replace(batches=[each.batches[0] for each in held])
                held = []
    except Exception:
        yield from held
        raise
    yield from held


def _local_rows(array: jax.Array) -> np.ndarray:
    if array.is_fully_addressable:
        return np.asarray(array)
    shards = {shard.index[0].start or 0: shard.data for shard in array.addressable_shards}
    return np.concatenate([shards[start] for start in sorted(shards)])
