"""A save after the death of a process. The survivors meet, and one whole replica of them writes it as a job of its own.

They may be an update apart, so the replica is the first of those that are furthest, and sound.
"""

import ctypes
import dataclasses
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from accel.backends.base.runtime import DistributedRuntime
from accel.checkpoint.checkpointer import Checkpointer, SaveCall
from accel.checkpoint.state import RunState
from accel.checkpoint.storage import Place
from accel.checkpoint.store import resolve
from accel.comm import interfaces, launcher_notes, stores
from accel.comm.gloo import GlooTransport
from accel.comm.survivors import Round
from accel.comm.topology import Topology
from accel.comm.transport import SingleProcessTransport, Transport
from accel.errors import AccelError, ProcessLostError, is_failing

_CALL = "save()"
_SECONDS_TO_END = 30  # for the script's own lines after the save
_FALLING_BACK = "Nothing was written, and the job goes on from its last checkpoint."


class Offer(NamedTuple):
    """What a survivor says in each round of the meeting."""

    progress: int  # the windows that it has closed
    fault: str | None  # why its state cannot be saved
    store: list[Any] | None = None  # where the rest of its replica can join it
    awaited: int | None = None  # the rank that it takes to be writing
    written: str | None = None  # the name of the checkpoint that it has written


class Rescue:
    """Stands between the script and its checkpointer, for the case that a process dies."""

    def __init__(
        self,
        runtime: DistributedRuntime,
        run: RunState,
        checkpointer: Checkpointer,
        is_listening: Callable[[], bool],
        log: Callable[[str], None],
    ) -> None:
        """`is_listening` says whether the script is going to save and stop when it is asked to."""
        self._runtime, self._run, self._checkpointer, self._log = runtime, run, checkpointer, log
        self._comm, self._survival = run.comm, run.comm.survival
        self._repeatable: SaveCall | None = None  # the script's latest save, if it has no values that go stale
        self._has_met = self._is_stop_seen = False
        self._written_at = -1  # the progress of the latest rescue
        self._dropped_steps = 0
        if self._survival.lifeline is not None and runtime.accel_has_spare_replica():
            self._survival.lifeline.is_wanted, self._survival.on_loss = is_listening, _fail_at_exit
            shared, registry = run.update_groups.shared, run.registry
            shared.on_lost_step = self._note_dropped_step
            shared.offer_registered, shared.compare_registered = registry.offer, registry.compare

    def save(self, call: SaveCall) -> Place:
        """Saves with all processes, or if one has died, with those that are left."""
        call.check()
        if not self._survival.has_lost:
            with suppress(ProcessLostError), self._survival.needing_all():
                self._run.update_groups.check_filled(_CALL, self._run.update_groups.models)
                with self._run.update_groups.rewound(_CALL):
                    path = self._checkpointer.save(call)
                if call.name is None:
                    self._repeatable = None if call.extra or call.weights else call
                return path
        if call.name is not None and self._survival.has_answered_in_part and not self._is_stop_seen:
            self._log(f"accel: {call.name} is not saved, as the metric that chose it may lack the dead process's part")
            return self._directory(call) / call.name
        return self._save_among_survivors(call)

    def save_alone(self, call: SaveCall) -> Place:
        """Saves on rank 0, as a job of its own. The others go on, and wait for it at their next collective."""
        comm = self._comm
        if comm.world_size == 1:
            return self.save(call)
        if comm.rank:
            raise AccelError("save(alone=True) is for the main process. Put it under `if acc.is_main:`.")
        if missing := self._run.find_what_others_hold():
            raise AccelError(f"One process cannot save this run, as the others have {missing}. Save on every process.")
        with comm.working(_CALL), comm.among(SingleProcessTransport(), Topology()):
            return self.save(call)

    def note_stop_read(self) -> None:
        """From here on, what the script does to its registered objects is meant for the save."""
        self._is_stop_seen = True
        self._run.registry.take_back()

    def close(self, *, is_stopping: bool) -> None:
        """Ends all collectives. To the others, a process that ends in an error of its own is as dead as any."""
        try:
            if not is_failing():
                self._save_unasked()
        finally:
            self._comm.is_closed, self._survival.on_loss = True, list
            if (lifeline := self._survival.lifeline) is not None and lifeline.is_wanted():
                lifeline.withdraw(is_death=is_failing() and not is_stopping)

    def _note_dropped_step(self) -> None:
        """Raises once the script has had a whole window in which to stop. It would else run to its end untrained."""
        self._run.registry.remember()
        self._dropped_steps += 1
        if self._dropped_steps > len(self._run.update_groups.groups) + 1:
            self._save_unasked()
            raise ProcessLostError(
                "A process has died, and the script has gone on training. Look at acc.should_stop after every "
                "optimizer_step(), also one that returns false, and when it is true, save and end the script."
            )

    def _save_unasked(self) -> None:
        """Repeats the script's last save, where it ends or goes on after a death with none."""
        if self._survival.has_lost and not self._has_met and self._repeatable is not None:
            self._save_among_survivors(self._repeatable)

    def _save_among_survivors(self, call: SaveCall) -> Place:
        self._has_met = True
        self._run.registry.take_back()
        with suppress(AccelError):  # this save takes its place
            self._checkpointer.wait()
        try:
            with ExitStack() as stack:
                name = self._meet(call, self._prepare(stack))
        finally:
            launcher_notes.ask_for_time(_SECONDS_TO_END)
        return self._directory(call) / name

    def _prepare(self, stack: ExitStack) -> str | None:
        """Takes this process back to where a resume begins, until `stack` ends. Returns any reason why it cannot."""
        try:
            with self._comm.among(SingleProcessTransport(), Topology()):
                stack.enter_context(self._run.update_groups.rewound(_CALL))
        except AccelError as error:
            return str(error).partition(" Nothing was written")[0]
        return self._survival.find_fault() or self._run.find_what_is_lost()

    def _meet(self, call: SaveCall, fault: str | None) -> str:
        """Returns the name of the checkpoint, once any survivor has written one."""
        lifeline, topology, timeout = self._survival.lifeline, self._comm.topology, self._runtime.config.timeout
        survivors = None if lifeline is None else lifeline.survivors
        assert survivors is not None
        progress, deadline = self._run.batch_state.closed_windows, time.monotonic() + timeout
        own = Offer(progress, fault or ("another has saved a later update" if progress < self._written_at else None))
        server = None
        if topology.shard_size > 1 and not topology.shard_rank:
            server = stores.serve_on(interfaces.own_address(), 0, timeout)
            own = own._replace(store=[server.host, server.port])
        while (heard := survivors.exchange(own)) is not None:
            offers = {rank: Offer(*said) for rank, said in sorted(heard.said.items())}
            for offer in offers.values():
                if offer.written is not None:
                    self._written_at = offer.progress
                    return offer.written
            if any(offer.awaited in heard.busy for offer in offers.values()):
                continue
            writers = choose_replica(offers, topology.shard_size)
            if writers is None and not (heard.busy and time.monotonic() < deadline):
                causes = [
                    f"On rank {rank}, {offer.fault.rstrip('.')}." for rank, offer in offers.items() if offer.fault
                ]
                cause = causes[0] if causes else "No replica has all its shards, at the same update."
                raise ProcessLostError(
                    f"A process has died, and the others have no sound state. {cause} {_FALLING_BACK}"
                )
            own = own._replace(awaited=None if writers is None else writers.start)
            if writers is not None and topology.rank in writers:
                own = self._write(call, own, heard, writers, offers[writers.start])
        raise ProcessLostError(f"So many processes have died that the others cannot meet. {_FALLING_BACK}")

    def _write(self, call: SaveCall, own: Offer, heard: Round, writers: range, first: Offer) -> Offer:
        """Returns what this process has to say afterwards."""
        count, rank = self._comm.world_size, self._comm.rank
        launcher_notes.ask_for_time(10 * self._runtime.config.timeout)
        try:
            with self._as_a_job(heard.name, writers, first.store):
                path = self._checkpointer.save_for_all(call)
        except AccelError as error:
            return own._replace(fault=f"the save failed: {error}")
        if rank == writers.start:
            left = {*heard.said, *heard.busy}
            gone = ", ".join(map(str, itertools.islice((other for other in range(count) if other not in left), 8)))
            self._log(f"accel: rank {gone} is lost. Rank {rank} has saved {path}, from which the job can go on")
        return own._replace(written=path.name)

    @contextmanager
    def _as_a_job(self, name: str, writers: range, address: list[Any] | None) -> Iterator[None]:
        comm, timeout = self._comm, self._runtime.config.timeout
        topology = dataclasses.replace(comm.topology, rank=comm.rank - writers.start, world_size=len(writers))
        transport: Transport = SingleProcessTransport()
        if address is not None:
            transport = GlooTransport(
                dist.PrefixStore(name, stores.connect(address[0], address[1], timeout)), topology, timeout
            )
        with closing(transport), comm.among(transport, topology), self._runtime.accel_sharding.among(comm):
            yield

    def _directory(self, call: SaveCall) -> Place:
        return resolve(os.fspath(call.directory), self._runtime.config.timeout)[1].absolute()


def _fail_at_exit() -> None:
    """A launcher takes status 0 for a job that is done, and the script's `sys.exit()` would give it that."""
    if sys.platform != "win32":  # where a job has one host, whose launcher has seen the death
        libc = ctypes.CDLL(None)  # unlike `os._exit` in an exit handler, this comes after Python has flushed its files
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(launcher_notes.RESTART_STATUS), None)


def choose_replica(offers: Mapping[int, Offer], size: int) -> range | None:
    """The ranks of the first replica among those that are whole, sound and furthest."""
    progress = {rank: offer.progress for rank, offer in offers.items() if offer.fault is None}
    replicas = [range(first, first + size) for first in progress if first % size == 0]
    whole = [ranks for ranks in replicas if len({progress.get(rank) for rank in ranks}) == 1]
    return max(whole, key=lambda ranks: progress[ranks.start], default=None)
