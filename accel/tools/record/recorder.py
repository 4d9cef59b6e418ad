"""Gets each update's fingerprint from all processes into the file, with no added wait or message.

A process's share rides on the report of a later update, once its device has finished with it. Only `save`, `load` and
`close` wait for what is still on its way.
"""

import itertools
import pickle
from collections import deque
from collections.abc import Sequence
from typing import Any

from accel.backends.base.device import Device
from accel.comm.communicator import Communicator
from accel.comm.process_group import CLOSING_SECONDS
from accel.errors import is_failing, warn
from accel.run_settings import RunSettings
from accel.tools.record.file import Writer
from accel.tools.record.fingerprint import Fingerprint, Share
from accel.tools.record.sketch import Sketcher


class Recorder:
    """The run's one record, for all update groups. Every process has a recorder, and rank 0's writes."""

    def __init__(self, path: str, device: Device, comm: Communicator, settings: RunSettings) -> None:
        self.settings = settings
        self.serials = itertools.count()
        self.sketcher = Sketcher(Device() if device.compiles_every_step else device)
        self._device, self._comm = device, comm
        self._writer = comm.run_or_raise_on_all("get_accelerator()", lambda: None if comm.rank else Writer(path))
        self._unread: deque[Fingerprint] = deque()
        self._unwritten: dict[int, tuple[Fingerprint, list[Share]]] = {}  # on rank 0, by serial

    def add(self, fingerprint: Fingerprint) -> None:
        """Takes an update that has ended."""
        fingerprint.start_read(self._device, self.sketcher)
        self._unread.append(fingerprint)
        if self._writer is not None:
            self._unwritten[fingerprint.serial] = fingerprint, []
        if self._comm.world_size == 1:
            self.receive([self.take_shares()])

    def take_shares(self, *, wait: bool = False) -> list[Share]:
        """This process's shares of the updates that its device has finished, which `receive` must then get."""
        shares = []
        while self._unread and (wait or self._unread[0].is_ready()):
            shares.append(self._unread.popleft().take_share())
        return shares

    def receive(self, shares_by_rank: Sequence[Sequence[Share]]) -> None:
        """Writes the updates for which every process has now sent its share."""
        if self._writer is None:
            return
        for share in itertools.chain.from_iterable(shares_by_rank):
            if share.serial in self._unwritten:
                self._unwritten[share.serial][1].append(share)
        for serial in [each for each, (_, shares) in self._unwritten.items() if len(shares) == len(shares_by_rank)]:
            self._write(self._writer, *self._unwritten.pop(serial))

    def flush(self, call: str) -> None:
        """Writes every update so far. Every process must call it."""
        self.receive(self._comm.all_gather_object(call, self.take_shares(wait=True)))

    def state_dict(self) -> dict[str, int] | None:
        """Where the record ends after a `flush`, on the process that writes it."""
        mark = None if self._writer is None else self._writer.sync()
        return None if mark is None else {"size": mark[0], "crc32": mark[1]}

    def load_state_dict(self, state: dict[str, int] | None) -> None:
        """Goes on from a checkpoint's place, after a `flush`. With none, the next update starts a new record."""
        if self._writer is not None:
            self._writer.rewind(None if state is None else (state["size"], state["crc32"]))

    def close(self) -> None:
        """Writes the last update. This is no collective, since a process may be leaving while the others train on."""
        comm, writer = self._comm, self._writer
        own = self.take_shares(wait=not is_failing())  # a failing process's device may never finish
        if writer is None:
            comm.transport.leave_last_message(pickle.dumps(own))
            return
        if self._unwritten and comm.world_size > 1:
            if (others := comm.transport.collect_last_messages(1 if is_failing() else CLOSING_SECONDS)) is not None:
                self.receive([own, *map(pickle.loads, others)])
        elif own:
            self.receive([own])
        writer.close()
        if self._unwritten and not is_failing():
            warn(
                f"The record {writer.path} lacks the last update, as another process did not close in time. "
                "Call acc.barrier() after the work that keeps it."
            )

    def _write(self, writer: Writer, fingerprint: Fingerprint, shares: Sequence[Share]) -> None:
        statements: dict[object, dict[str, Any]] = {
            "settings": {"settings": fingerprint.settings},
            fingerprint.group: {"group": fingerprint.group, "parameters": fingerprint.parameters},
        }
        writer.write(statements, fingerprint.line(shares))
