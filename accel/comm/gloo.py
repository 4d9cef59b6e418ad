"""The processes' connection on the host: small messages and CPU tensors over gloo, and who failed to answer."""

import atexit
import re
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import AllgatherOptions

from accel import torch_private
from accel.comm.topology import Topology
from accel.errors import AccelError
from accel.tensors import as_bytes

_SLOT = 512  # every exchange starts with this many bytes, so that gloo never sees sizes that differ
_LENGTH = 8
_CHUNK_BYTES = 32 * 2**20
_ROLL_CALL_SECONDS = 1.0


class GlooTransport:
    def __init__(self, session: dist.Store, ranks: Topology, timeout: float) -> None:
        self._session, self._ranks, self._timeout = session, ranks, timeout
        self._failure: str | None = None
        # Apart, so that a message can never be taken for part of a tensor.
        self._messages: Any = self._new_group("messages")
        self._tensors: Any = self._new_group("tensors")
        # This also keeps the groups from becoming garbage: a forked loader worker that collects one hangs.
        atexit.register(self.close)

    def close(self) -> None:
        atexit.unregister(self.close)
        self._messages = self._tensors = None

    def exchange(self, call: str, message: bytes, timeout: float) -> list[bytes]:
        room = _SLOT - _LENGTH - 1
        packed = zlib.compress(message, 1) if room < len(message) < 2**16 else None
        body = b"\0" + message if packed is None else b"\1" + packed
        with self.watch(call, timeout):
            received = self._all_gather(len(body).to_bytes(_LENGTH) + body[: room + 1], _SLOT, timeout)
            lengths = [int.from_bytes(slot[:_LENGTH]) for slot in received]
            if max(lengths) > room + 1:
                bodies = self._all_gather(body, max(lengths), timeout)
            else:
                bodies = [slot[_LENGTH:] for slot in received]
        return [
            zlib.decompress(body[1:length]) if body[0] else body[1:length]
            for body, length in zip(bodies, lengths, strict=True)
        ]

    def all_sum(self, call: str, tensors: Sequence[Tensor]) -> None:
        with self.watch(call):
            in_chunks(tensors, lambda flat: self._tensors.allreduce([flat]).wait())

    def broadcast(self, call: str, tensors: Sequence[Tensor], source: int) -> None:
        with self.watch(call):
            in_chunks(tensors, lambda flat: self._tensors.broadcast(as_bytes(flat), source).wait())

    @contextmanager
    def watch(self, call: str, timeout: float | None = None) -> Iterator[None]:
        """Turns a transport's error into one that names the call, and the ranks that were not in it."""
        if self._failure is not None:
            raise AccelError(f"{call} cannot run, as the processes lost contact earlier: {self._failure}")
        started = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            if not (isinstance(error, dist.DistError) or "gloo" in str(error).lower()):
                raise
            waited = time.monotonic() - started
            if waited >= 0.95 * (self._timeout if timeout is None else timeout):
                advice = "Every process must make the same calls; if one is only slow, raise the config key timeout."
            elif re.search("closed|reset|broken pipe|remote process exited", str(error), re.IGNORECASE):
                advice = "The connection closed, so a process has died, raised or finished early: see its output."
            else:
                self._failure = str(error)
                raise AccelError(f"{call} failed in the transport: {error}") from error
            self._failure = f"{call} on rank {self._ranks.rank} gave up after {waited:.1f} s: {self._roll_call(call)}."
            raise AccelError(f"{self._failure} {advice}") from None

    def _roll_call(self, call: str) -> str:
        """Each process that was waiting signs the store as its wait fails. The rest are the missing ones."""
        calls: dict[int, str] = {}
        answered = threading.Event()

        def ask() -> None:
            with suppress(RuntimeError):
                self._session.set(f"waiting/{self._ranks.rank}", call)
                time.sleep(_ROLL_CALL_SECONDS)
                for rank in range(self._ranks.world_size):
                    if self._session.check([f"waiting/{rank}"]):
                        calls[rank] = self._session.get(f"waiting/{rank}").decode()
                answered.set()

        asker = threading.Thread(target=ask, daemon=True)  # the store hangs if its host has vanished
        asker.start()
        asker.join(5 * _ROLL_CALL_SECONDS)
        if not answered.is_set():
            return "the job's store, which rank 0 or its launcher serves, does not answer"
        missing = [str(rank) for rank in range(self._ranks.world_size) if rank not in calls]
        findings = [f"rank {rank} was in {theirs}" for rank, theirs in calls.items() if theirs != call][:8]
        if missing:
            findings.insert(0, f"rank {', '.join(missing[:32])} did not make this call")
        return "; ".join(findings) or "every rank made this call, but they could not reach each other"

    def _all_gather(self, data: bytes, size: int, timeout: float) -> list[bytes]:
        mine = torch.frombuffer(bytearray(data.ljust(size, b"\0")), dtype=torch.uint8)
        rows = torch.empty(self._ranks.world_size, size, dtype=torch.uint8, device="cpu")
        options = AllgatherOptions()
        options.timeout = timedelta(seconds=max(timeout, 0.001))
        self._messages.allgather([list(rows)], [mine], options).wait()
        return [row.tobytes() for row in rows.numpy()]

    def _new_group(self, name: str) -> dist.ProcessGroupGloo:
        store, ranks = dist.PrefixStore(name, self._session), self._ranks
        with self.watch("get_accelerator()"):
            return dist.ProcessGroupGloo(store, ranks.rank, ranks.world_size, timedelta(seconds=self._timeout))


@torch.no_grad()
def in_chunks(tensors: Sequence[Tensor], collective: Callable[[Tensor], object]) -> None:
    """Runs an in-place collective over flat copies of the tensors, a few at a time to bound the extra memory."""

    def run(chunk: list[Tensor]) -> None:
        if len(chunk) == 1 and chunk[0].is_contiguous():
            collective(chunk[0].view(-1))
            return
        flat = torch.cat([tensor.reshape(-1) for tensor in chunk])
        collective(flat)
        parts = flat.split([tensor.numel() for tensor in chunk])
        torch_private.copy_all(chunk, [part.view(tensor.shape) for part, tensor in zip(parts, chunk, strict=True)])

    chunks: dict[torch.dtype, list[Tensor]] = {}
    sizes: dict[torch.dtype, int] = {}
    for tensor in tensors:
        # Through .data, so that a graph which saved a buffer can still run backward.
        tensor = torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data
        if sizes.get(tensor.dtype, 0) + tensor.nbytes > _CHUNK_BYTES and tensor.dtype in chunks:
            run(chunks.pop(tensor.dtype))
            del sizes[tensor.dtype]
        if tensor.numel():
            chunks.setdefault(tensor.dtype, []).append(tensor)
            sizes[tensor.dtype] = sizes.get(tensor.dtype, 0) + tensor.nbytes
    for chunk in chunks.values():
        run(chunk)
