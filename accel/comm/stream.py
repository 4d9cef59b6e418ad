"""Broadcasts any amount of tensors through one small buffer, straight to where each process wants them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from accel.comm.communicator import Communicator

PIECE_BYTES = 16 * 2**20
_LEAST_PIECE_BYTES = 2**16
_ALIGNMENT = 16  # that of the widest dtype

Reader = Callable[[Tensor, int, Tensor], None]  # fills its last argument with a tensor's rows, from the given one on


class Destination(NamedTuple):
    """Where one process keeps a tensor's numbers: all of them, or a shard's, which may be none.

    A shard has consecutive rows, from `first_row` on. Where a layer is split by its inputs, it has only some
    consecutive columns of those, from `first_column` on.
    """

    rows: Tensor
    first_row: int = 0
    first_column: int = 0

    def fill_from(self, arrived: Tensor, first_row: int = 0) -> None:
        """Copies in what belongs here of some whole rows of the tensor, which begin at `first_row`."""
        own, arrived = torch.atleast_1d(self.rows), torch.atleast_1d(arrived)
        start, stop = max(first_row, self.first_row), min(first_row + len(arrived), self.first_row + len(own))
        if start < stop:
            part = arrived[start - first_row : stop - first_row]
            if own.ndim > 1:
                part = part.narrow(1, self.first_column, own.shape[1])
            own[start - self.first_row : stop - self.first_row].copy_(part)


class _Run(NamedTuple):
    """Some rows of one of the tensors, and their bytes in a piece."""

    tensor: int
    rows: range
    span: slice


def copy_rows(tensor: Tensor, first_row: int, out: Tensor) -> None:
    """The `Reader` for tensors that are in memory."""
    out.copy_(torch.atleast_1d(tensor)[first_row : first_row + len(out)])


@torch.no_grad()
def stream(
    comm: Communicator,
    call: str,
    tensors: Sequence[tuple[Tensor, Destination | None]],
    source: int,
    carrier: torch.device,
    read: Reader = copy_rows,
) -> None:
    """Copies each of `source`'s dense tensors to every process's destination for it. If one fails, all raise.

    Args:
        comm: All its processes must make this call.
        call: The script's call, to name in errors.
        tensors: Each with this process's destination, if it wants any of it. Apart from `source`'s, the tensors only
            give shapes and types, which must be alike on all.
        source: The rank that has the numbers.
        carrier: The device whose collective carries them.
        read: How `source` gets at them.
    """
    if comm.world_size == 1:
        tensors = [route for route in tensors if not _read_directly(*route, read)]
    pieces = list(_in_pieces([tensor for tensor, _ in tensors]))
    if not pieces:
        return
    allocate = functools.partial(torch.empty, max(piece[-1].span.stop for piece in pieces), dtype=torch.uint8)

    def make_buffers() -> tuple[Tensor, Tensor]:
        buffer = allocate(device=carrier if comm.world_size > 1 else "cpu")
        return buffer if buffer.is_cpu or comm.rank != source else allocate(device="cpu"), buffer

    on_host, buffer = comm.run_or_raise_on_all(call, make_buffers)

    def rows_in(memory: Tensor, run: _Run) -> Tensor:
        tensor = tensors[run.tensor][0]
        return memory[run.span].view(tensor.dtype).view(len(run.rows), *tensor.shape[1:])

    def fill(piece: list[_Run]) -> None:
        for run in piece:
            read(tensors[run.tensor][0], run.rows.start, rows_in(on_host, run))
        if on_host is not buffer:
            buffer[: piece[-1].span.stop].copy_(on_host[: piece[-1].span.stop])

    def hand_out(piece: list[_Run]) -> None:
        for run in piece:
            if (destination := tensors[run.tensor][1]) is not None:
                destination.fill_from(rows_in(on_host if destination.rows.is_cpu else buffer, run), run.rows.start)

    # A process that fails stays in the broadcasts, as a device's collective could not tell the others that it has left.
    failures: list[Exception] = []

    def attempt(action: Callable[[list[_Run]], None], piece: list[_Run]) -> None:
        try:
            if not failures:
                action(piece)
        except Exception as failure:
            failures.append(failure)

    def raise_failure() -> None:
        if failures:
            raise failures.pop()

    for piece in pieces:
        if comm.rank == source:
            attempt(fill, piece)
        if comm.world_size > 1:
            comm.transport.broadcast(call, [buffer[: piece[-1].span.stop]], source)
        attempt(hand_out, piece)
    comm.run_or_raise_on_all(call, raise_failure)


def _read_directly(tensor: Tensor, destination: Destination | None, read: Reader) -> bool:
    """Saves a lone process one copy, where the destination is laid out as a piece would be. Returns whether it is."""
    if destination is None or not tensor.numel():
        return True
    own = destination.rows
    if is_alike := own.is_cpu and own.is_contiguous() and (own.dtype, own.shape) == (tensor.dtype, tensor.shape):
        read(tensor, 0, torch.atleast_1d(own))
    return is_alike


def _in_pieces(tensors: Sequence[Tensor]) -> Iterator[list[_Run]]:
    """Packs whole rows into pieces. None outgrows the largest tensor, for whose gradient training has room anyway."""
    room = min(PIECE_BYTES, max([_LEAST_PIECE_BYTES, *(tensor.nbytes for tensor in tensors)]))
    piece: list[_Run] = []
    used = 0
    for number, tensor in enumerate(tensors):
        left = range(0 if not tensor.numel() else len(tensor) if tensor.ndim else 1)
        row_bytes = tensor.nbytes // (len(left) or 1)
        while left:
            if piece and used + row_bytes > room:
                yield piece
                piece, used = [], 0
            rows = left[: max(1, (room - used) // row_bytes)]
            end = used + len(rows) * row_bytes
            piece.append(_Run(number, rows, slice(used, end)))
            left, used = left[len(rows) :], end + -end % _ALIGNMENT
    if piece:
        yield piece
