"""One save: a copy while training waits, then the writing and the commit in a thread."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress

import jax
from etils import epath

from jaxhooks.checkpointing import arrays
from jaxhooks.checkpointing.checksums import finish_checksums, start_checksums
from jaxhooks.checkpointing.commits import Commits
from jaxhooks.checkpointing.manifest import (
    FIRST_NAMES,
    SECOND_NAMES,
    Manifest,
    PartNames,
    SavedFile,
    SavedLeaf,
    outline_of,
)
from jaxhooks.checkpointing.replicas import ReplicasDiffer, require_same_replicas
from jaxhooks.cluster.peers import PeerLeft, Peers
from jaxhooks.devices.transfers import copy_of, copy_to_devices, is_offloaded, is_on_cpu
from jaxhooks.errors import CheckpointError, RetentionError, WorkdirLostError
from jaxhooks.exact_json import Json
from jaxhooks.notices import for_this_job
from jaxhooks.trees import PyTree, Skeleton, is_key, spec_of
from jaxhooks.workdir import documents, files
from jaxhooks.workdir.lock import WorkdirLock

_CALL_OFF_SECS = 5


class Save(threading.Thread):
    """Saves one step. On the chief it calls `then` after the commit, before any process is done.

    Attributes:
        copy: the leaves, if they are all copies in host memory, until they are saved.
    """

    def __init__(
        self,
        folders: Commits,
        step: int,
        state: PyTree,
        record: Json,
        metrics: Mapping[str, float],
        then: Callable[[], None],
        lock: WorkdirLock,
        *,
        is_recovery: bool,
    ) -> None:
        # Orbax's threads inherit `daemon`, so that a second Ctrl-C need not wait for them.
        super().__init__(name=f"jaxhooks-save-{step}", daemon=True)
        self.step = step
        self.error: BaseException | None = None
        self.cancelled = threading.Event()
        self.left_devices = threading.Event()  # from then on the state may be donated
        self.done = threading.Event()
        self._folders = folders
        self._then = for_this_job(then)
        self._lock = lock
        self._is_recovery = is_recovery
        self._peers = Peers()
        self._record = documents.serialise(record)
        self._metrics = dict(metrics)
        self._outline = outline_of(state)
        self._skeleton, leaves = Skeleton.split(state)
        is_piecewise = arrays.is_written_piecewise(leaves)
        copied = [_needs_copy(leaf, is_piecewise=is_piecewise) for leaf in leaves]
        with jax.set_mesh(None):
            pairs = zip(leaves, copied, strict=True)
            self._leaves = [_own_copy(leaf) if is_copied else leaf for leaf, is_copied in pairs]
        self.copy = self._leaves if all(copied) else None
        self._checksums = start_checksums(self._leaves, of_each_replica=True)
        self._kinds = [_kind(leaf) for leaf in self._leaves]
        # Several processes meet on the devices, which only one thread may use at a time.
        if self.copy is not None and self._peers.count == 1:
            self.left_devices.set()

    def run(self) -> None:
        try:
            self._save()
            self.copy = None
        except BaseException as error:
            self.error = error
            # The others get a moment to finish writing, before the chief deletes their folder.
            with suppress(Exception):
                self._peers.exchange(None, _CALL_OFF_SECS)
        finally:
            self._peers.close()
            is_called_off = self.error or self.cancelled.is_set()
            if is_called_off and self._peers.is_chief and self._lock.may_write():
                with suppress(Exception):  # what stays is set aside at the next start
                    self._folders.discard_save(self.step)
            self._leaves = []
            self._checksums = []
            self.left_devices.set()
            self.done.set()

    @property
    def may_succeed_later(self) -> bool:
        """Whether storage may be the cause of its error. Clients raise errors of any class."""
        return not isinstance(self.error, WorkdirLostError | ReplicasDiffer | RetentionError)

    def _save(self) -> None:
        self._lock.require()
        folder = self._folders.save_folder(self.step)
        names = FIRST_NAMES
        if self._peers.is_chief:
            names = self._folders.begin_save(self.step)
            files.write(folder / names.record, self._record)
        names = SECOND_NAMES if self._is_so_anywhere(names == SECOND_NAMES) else FIRST_NAMES
        # Orbax syncs the processes through the devices here, while the training thread waits.
        write = arrays.ArrayWrite(folder / names.state, self._outline, self._leaves, self._meet)
        self._leaves = []
        self.left_devices.set()
        write.finish()
        self._meet()
        require_same_replicas(self._peers, self._checksums, self._skeleton.names("state"))
        if self._peers.is_chief and not self.cancelled.is_set():
            self._lock.require()
            self._folders.commit(self._manifest(folder, names))
            self._lock.record_save(self.step)
            self._then()
        self._meet()

    def _meet(self, **_: object) -> None:
        self._is_so_anywhere(False)

    def _is_so_anywhere(self, fact: bool) -> bool:
        """Whether it is so on any process. One that has failed sends None."""
        with suppress(PeerLeft):
            facts = self._peers.exchange(fact, arrays.TIMEOUT_SECS)
            if None not in facts:
                return any(facts)
        self._peers.close()  # all know, so there is nothing to call off
        raise CheckpointError("another process failed to write its part")

    def _manifest(self, folder: epath.Path, names: PartNames) -> Manifest:
        listed = {names.record: SavedFile.of(folder, names.record, len(self._record))}
        for name, size in sorted(files.sizes(folder / names.state).items()):
            listed[f"{names.state}/{name}"] = SavedFile.of(folder / names.state, name, size)
        # Orbax only logs it if it finds no process's files, and older checkpoints would then go.
        if len(listed) > 1 and f"{names.state}/manifest.ocdbt" not in listed:
            raise CheckpointError("Orbax wrote no index of the arrays")
        leaves = [
            SavedLeaf(*kind, checksum)
            for kind, checksum in zip(self._kinds, finish_checksums(self._checksums), strict=True)
        ]
        return Manifest(self.step, self._metrics, self._outline, leaves, listed, self._is_recovery)


def _needs_copy(leaf: jax.Array, *, is_piecewise: bool) -> bool:
    """Whether Orbax would write from the array itself, as it does from host memory.

    The next step could then not reuse its buffer, and would copy it far more slowly.
    """
    return not is_piecewise if is_offloaded(leaf) else is_on_cpu(leaf.sharding)


def _own_copy(leaf: jax.Array) -> jax.Array:
    if is_key(leaf):
        return copy_to_devices([leaf], [spec_of(leaf, leaf.sharding)])[0]
    return copy_of(leaf, leaf.sharding)


def _kind(leaf: jax.Array) -> tuple[tuple[int, ...], str, bool, str | None]:
    key_impl = str(jax.random.key_impl(leaf)) if is_key(leaf) else None
    return leaf.shape, str(leaf.dtype), jax.typeof(leaf).weak_type, key_impl
