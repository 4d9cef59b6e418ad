"""The collectives of `fully_shard`, made safe for processes that do not all run the same layers.

Left alone, such processes would hang, or gather one block's shards with another's. Here each says what it needs, and
all then take part in everything that was asked for. One that is waiting in any other call takes part too, which is how
a process with no evaluation batch left keeps the others going.

Tensor-parallel peers cannot stand in for each other like that. They must ask for the same, or all processes raise.
"""

import itertools
import math
import pickle
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from accel import torch_private
from accel.backends.base.gradients import copies
from accel.backends.base.sharding import check_unchanged
from accel.backends.fsdp import loans
from accel.backends.fsdp.mesh import REPLICA, SHARD, Mesh, local
from accel.backends.fsdp.unit import Unit
from accel.comm.by_rank import NO_TERMS, ByRank, Terms
from accel.comm.communicator import Communicator, digest_of
from accel.comm.fetching import NO_HELP, Fetching
from accel.comm.survival import Survival
from accel.comm.transport import Exchange, TransportWrapper
from accel.config import Config
from accel.errors import AccelError, by_rank, differ, missed_call_advice
from accel.tensors import add_in_order
from accel.torch_private import foreach

# Renamed in torch 2.13.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_REQUEST, _ANNOUNCEMENT, _OFFER, _MESSAGE, _CLOSING, _IDLE = b"r", b"a", b"o", b"m", b"f", b"i"
_SECONDS_FOR_PEERS = 10.0
FORWARD, BACKWARD = "a sharded model's forward", "backward_step()"


class _Request(NamedTuple):
    unit: int
    gradients: tuple[int, ...] | None  # those of its parameters to reduce, or None to gather its weights
    drops: int = 0  # as in `TrainingPass`, as is the next
    is_last: bool = False
    is_inference: bool = False  # a gather for a forward that trains nothing


_Requests = Mapping[_Request, Sequence[range]]  # each with the ranks that have made it


@dataclass
class _Own:
    """This process's request, with the buffers that `fully_shard` has made for it."""

    request: _Request
    output: Tensor
    input: Tensor
    reached: Sequence[int] = ()  # `input` has a row for each process, with its part of each of these gradients
    is_weightless: bool = False  # then `input` is all zeros, and serves any sum of those gradients
    is_answered: bool = False  # whether `output` has got their sums

    def fits(self, indices: Sequence[int]) -> bool:
        """Whether `input` is just what this process has to bring to the sum of these gradients."""
        return self.reached == indices and (self.is_weightless or list(self.request.gradients or ()) == indices)


class TrainingPass(NamedTuple):
    """The backward pass that is running."""

    parameters: Collection[Tensor]  # the rest get no gradient from it
    is_weightless: bool | Tensor  # a tensor where the weight is on the device
    drops: int  # how often its window has been dropped, which one process may do while another is still in backward
    is_last: bool


class CollectiveScheduler(TransportWrapper):
    """Runs the gathers and reductions that any process asks for, also while this one waits for a message."""

    def __init__(self, inner: Fetching, survival: Survival, mesh: Mesh, config: Config, device: torch.device) -> None:
        super().__init__(inner)
        self._fetching, self._survival, self._device = inner, survival, device
        self.units: list[Unit] = []
        self.count_writes: Callable[[Tensor], int]  # the communicator's, which is made later, and before any unit
        self.training: TrainingPass | None = None
        # By shard, and then by `drops`: what it got from passes that did not reach it here, or None if all did.
        self.pending_grads: Sums = {}
        # Of those keys, the ones whose sum over the replicas waits for the window's end, as it has several passes.
        self.unsummed: set[tuple[Tensor, int]] = set()
        self._mesh, self._process_group, self._timeout = mesh, mesh.groups.get(SHARD), config.timeout
        self._shard_size, self._tensor_size = mesh.topology.shard_size, mesh.topology.tensor_size
        # With `bitwise`, all of a shard's gradient goes through this to `pending_grads`.
        self.ordered_terms = OrderedTerms(self.pending_grads, self._shard_size) if config.bitwise else None
        # Whether all processes are taken to run the same layers, and announce nothing. None outside a training pass.
        self.is_in_lockstep: bool | None = None
        self._unannounced = 0  # a checksum of the collectives made in lockstep
        self.has_failed_pass = False  # with tensor-parallel peers, and since its latest message
        self._has_announced = False  # to its peers, in this pass
        self._is_inferring = False

    def add_unit(self, unit: Any, shapes: Sequence[torch.Size]) -> None:
        """Takes over the collectives of a unit that `fully_shard` has wrapped, and gathers to these shapes."""
        unit.number = len(self.units)
        unit.shards = list(unit.parameters())
        unit.widths = [math.ceil(shape[0] / self._shard_size) * math.prod(shape[1:]) for shape in shapes]
        self.units.append(unit)
        unit.set_custom_all_gather(_Collective(unit, self._gather))
        unit.set_custom_reduce_scatter(_Collective(unit, self._reduce))
        if self._shard_size == 1:  # then `fully_shard` only copies, and this hook is the one way to the copy
            unit.set_all_reduce_hook(lambda gradients: self._reduce(unit, gradients, gradients))
        unit.set_gradient_divide_factor(1.0)  # the core wants the sum
        unit.set_force_sum_reduction_for_comms(True)

    def poll(
        self, call: str, message: bytes, timeout: float, terms: Terms = NO_TERMS, for_main: bytes | None = None
    ) -> ByRank[bytes]:
        messages = self._wait(call, _MESSAGE + self._unannounced.to_bytes(4) + message, timeout, terms, for_main)
        self._unannounced = 0
        if _CLOSING in messages.values:
            gone = ", ".join(map(str, messages.ranks_where(_CLOSING.__eq__)))
            raise AccelError(
                f"Rank {gone} did not make this call, {call}, but closed its accelerator.{missed_call_advice(call)}"
            )
        if differ([message[1:5] for message in messages.values]):
            raise AccelError(
                f"{call} found that the processes have run different layers, so their weights got mixed. "
                "Set find_unused_parameters: true."
            )
        return messages.map(lambda message: message[5:])

    def serve_until_all_close(self) -> None:
        """Helps the others until they close too: rank 0 may still be running the model, to print a sample say."""
        self._wait("close()", _CLOSING, self._timeout, NO_TERMS, None)

    def serve_until_idle(self, call: str) -> None:
        while True:
            messages = self._exchange(call, _IDLE)
            if not any(message[:1] in (_REQUEST, _ANNOUNCEMENT) for message in messages.values):
                return
            self._serve(call, _requests(messages), None)

    def announce_to_peers(self, what: str, detail: str = "") -> None:
        """Says that collectives with the peers are next. In lockstep, a pass's first such message stands for all.

        The `detail` must be alike among the peers too, and may differ from one batch to the next.
        """
        if self._tensor_size > 1 and not (self.is_in_lockstep and self._has_announced):
            self._has_announced, call = True, FORWARD if self.training is None else BACKWARD
            self._serve(call, _requests(self._exchange(call, _ANNOUNCEMENT + what.encode(), detail)), None)

    @contextmanager
    def inferring(self) -> Iterator[None]:
        """Goes around a forward that trains nothing, and which the script may so run on some processes only."""
        outer, self._is_inferring = self._is_inferring, True
        try:
            yield
        finally:
            self._is_inferring = outer

    def agree_on_lockstep(self, call: str, subject: object) -> bool:
        """Returns whether all processes are starting the same pass. One that skips its batch is not."""
        offer = _OFFER + self._unannounced.to_bytes(4) + repr((call, subject)).encode()
        messages, self._has_announced = self._exchange(call, offer), False
        self._serve(call, _requests(messages), None)
        return not differ(messages.values)

    def _wait(self, call: str, message: bytes, timeout: float, terms: Terms, for_main: bytes | None) -> ByRank[bytes]:
        """Sends `message` until every process is waiting with one of its own."""
        while True:
            messages = self._poll(call, message, timeout, terms, for_main)
            if all(message[:1] in (_MESSAGE, _CLOSING) for message in messages.values):
                return messages
            self._check_peers(call, messages, message)
            self._serve(call, _requests(messages), None)

    def _exchange(self, call: str, message: bytes, detail: str = "") -> ByRank[bytes]:
        terms, topology = NO_TERMS, self._mesh.topology
        if message[:1] == _ANNOUNCEMENT:  # these add up to 0 where all peers have the same detail
            times = -1 if topology.tensor_rank else self._tensor_size - 1
            terms = Terms((times * int.from_bytes(digest_of((topology.data_rank, detail))),))
        messages = self._poll(call, message, self._timeout, terms, None)
        self._check_peers(call, messages, message + detail.encode())
        return messages

    def _poll(self, call: str, message: bytes, timeout: float, terms: Terms, for_main: bytes | None) -> ByRank[bytes]:
        """After a failed pass, its peers may be waiting in a layer's collective, which nothing else would end."""
        if not self.has_failed_pass:
            return self.inner.poll(call, message, timeout, terms, for_main)
        self.has_failed_pass = False
        try:
            return self.inner.poll(call, message, min(timeout, _SECONDS_FOR_PEERS), terms, for_main)
        except AccelError as error:
            verdict = (
                f"With tensor_parallel, backward has raised on rank {self._mesh.topology.rank} and not on all its "
                "peers, which cannot go on without it. Let that error end the job."
            )
            if (lifeline := self._survival.lifeline) is not None:
                lifeline.end_job(verdict := lifeline.verdict or verdict)
            raise AccelError(verdict) from error

    def _check_peers(self, call: str, messages: ByRank[bytes], own_in_full: bytes) -> None:
        """Raises unless all peers are running the same layer, or none of them is running any."""
        if self._tensor_size == 1:
            return
        pairs = itertools.pairwise(messages.map(_running).spans())
        changes = (ranks.start for (_, before), (ranks, after) in pairs if before != after)
        announced = zip(messages.values, messages.terms, strict=True)
        do_details_differ = any(terms.sums[0] for message, terms in announced if message[:1] == _ANNOUNCEMENT)
        if do_details_differ or any(rank % self._tensor_size for rank in changes):
            doing = {_REQUEST: "a block of the model", b"": "no layer"}
            in_full = self.inner.poll(call, _running(own_in_full), self._timeout)
            shown = by_rank(doing.get(message[:1]) or message[1:].decode() for message in in_full)
            raise AccelError(
                f"With tensor_parallel, {self._tensor_size} processes run each layer together, and here they do not "
                f"({shown}). Run every forward, backward_step() and skip_batch() on all of them: go by acc.data_rank, "
                "not by acc.rank or acc.is_main."
            )

    def _gather(self, unit: Unit, output: Tensor, input: Tensor) -> None:
        is_inference = self._is_inferring and self.training is None and not self.is_in_lockstep
        request = _Request(unit.number, None, is_inference=is_inference)
        self._ask(FORWARD if self.training is None else BACKWARD, _Own(request, output, input))
        if self._survival.has_lost:  # the forward goes on to the script's save, on numbers that do no harm
            output.copy_(input.repeat(self._shard_size))
            self._survival.note_answer()

    def _reduce(self, unit: Unit, output: Tensor, input: Tensor) -> None:
        reached = sorted(unit.reached)
        unit.reached.clear()
        if self.training is None:  # a backward that is this process's own, which has no sum to give a shard
            output.zero_()
            return
        parameters, is_weightless, drops, is_last = self.training
        if isinstance(is_weightless, Tensor):
            input.masked_fill_(is_weightless, 0)
        elif is_weightless:
            input.fill_(-0.0)
        wanted = tuple(index for index in reached if unit.shards[index] in parameters)
        wanted = () if is_weightless is True and not self.is_in_lockstep else wanted
        own = _Own(_Request(unit.number, wanted, drops, is_last), output, input, reached, is_weightless is True)
        self._ask(BACKWARD, own)
        if not own.is_answered:  # its sums, if it has any, are in `pending_grads`
            output.fill_(-0.0)  # which changes no bit of what it is added to

    def _ask(self, call: str, own: _Own) -> None:
        if self.is_in_lockstep:
            self._unannounced = zlib.crc32(repr(own.request).encode(), self._unannounced)
            self._serve(call, {own.request: [range(self._shard_size)]}, own)
        else:
            try:
                messages = self._exchange(call, _REQUEST + pickle.dumps(tuple(own.request)))
            except AccelError as error:
                error.args = (f"{error} {NO_HELP}",) if call == FORWARD else error.args
                raise
            self._serve(call, _requests(messages), own)

    @torch.no_grad()
    def _serve(self, call: str, requests: _Requests, own: _Own | None) -> None:
        reductions: dict[tuple[int, int], dict[_Request, Sequence[range]]] = {}
        for request, ranks in requests.items():
            if request.gradients:
                reductions.setdefault((request.unit, request.drops), {})[request] = ranks
            elif request.gradients is None and (own is None or own.request != request):
                loans.collect(self.units[request.unit].shards)
            if request.is_inference and sum(map(len, ranks)) < self._mesh.topology.world_size:
                self._check_unchanged(self.units[request.unit])
        with self._survival.outliving(), self.watch(call):
            for number in sorted({request.unit for request in requests if request.gradients is None}):
                is_own = own is not None and own.request[:2] == (number, None)
                buffers = (own.output, own.input) if own and is_own else self._spare_buffers(self.units[number])
                self._all_gather(call, *buffers)
            for number, drops in sorted(reductions):
                is_own = own is not None and (own.request.unit, own.request.drops) == (number, drops)
                self._sum(self.units[number], reductions[number, drops], drops, own if is_own else None)

    def _check_unchanged(self, unit: Unit) -> None:
        """For a gather that only some ask for. The others are at another line, and may have made other writes."""
        with torch_private.without_torch_function():
            check_unchanged(self._fetching, FORWARD, "the weights", [*map(self.count_writes, unit.shards)])

    def _spare_buffers(self, unit: Unit) -> tuple[Tensor, Tensor]:
        """The output and input for a gather that only other processes need."""
        flats = (local(shard).flatten() for shard in unit.shards)
        padded = [F.pad(flat, (0, width - len(flat))) for flat, width in zip(flats, unit.widths, strict=True)]
        input = torch.cat(padded).to(self._device, unit.gathered_as)
        return input.new_empty(self._shard_size * len(input)), input

    def _sum(self, unit: Unit, requests: _Requests, drops: int, own: _Own | None) -> None:
        """Reduces every gradient of the unit that one of the requests has."""
        indices = sorted({index for request in requests for index in request.gradients or ()})
        is_last = all(request.is_last for request in requests)
        for shard in (unit.shards[index] for index in indices):
            if drops not in (pending := self.pending_grads.setdefault(shard, {})):
                pending[drops] = None
                if REPLICA in self._mesh.groups and not is_last:
                    self.unsummed.add((shard, drops))
        is_just_own = own is not None and own.fits(indices)
        if own is not None and is_just_own and self.ordered_terms is None:
            self._reduce_scatter(own.output, own.input)
            self._sum_replicas(unit, indices, drops, own.output)
            own.is_answered = True
            return
        input = own.input if own is not None and is_just_own else self._input_for(unit, indices, own)
        widths = [unit.widths[index] for index in indices]
        if self.ordered_terms is not None:
            rows = [dict(zip(indices, row.split(widths), strict=True)) for row in self._all_to_all(input)]
            sent = {rank: asked.gradients or () for asked, runs in requests.items() for rank in itertools.chain(*runs)}
            self.ordered_terms.add(
                [{(unit.shards[i], drops): row[i] for i in sent.get(rank, ())} for rank, row in enumerate(rows)]
            )
        else:
            self._reduce_scatter(output := input.new_empty(sum(widths)), input)
            self._sum_replicas(unit, indices, drops, output)
            for index, total in zip(indices, output.split(widths), strict=True):
                pending = self.pending_grads[unit.shards[index]]
                pending[drops] = total if (earlier := pending[drops]) is None else earlier + total
        if not (is_just_own or input.is_cpu):  # this may be any of fully_shard's streams, and the next reader's another
            torch.accelerator.current_stream().synchronize()

    def _sum_replicas(self, unit: Unit, indices: list[int], drops: int, output: Tensor) -> None:
        """Sums what a reduce-scatter gave over the replicas, while backward goes on, unless that is left for later."""
        if REPLICA in self._mesh.groups:
            parts = zip(indices, output.split([unit.widths[index] for index in indices]), strict=True)
            due = [part for index, part in parts if (unit.shards[index], drops) not in self.unsummed]
            self._mesh.all_reduce(REPLICA, [output] if len(due) == len(indices) else due)

    def _input_for(self, unit: Unit, indices: list[int], own: _Own | None) -> Tensor:
        """This process's terms of these gradients, with -0.0 for those that it has not got."""
        parts: dict[int, Tensor] = {}
        if own is not None and own.request.gradients and own.reached:
            columns = own.input.view(self._shard_size, -1).split([unit.widths[index] for index in own.reached], 1)
            parts = {index: columns[own.reached.index(index)] for index in own.request.gradients}
        nothing = local(unit.shards[0]).new_full((), -0.0, device=self._device).expand
        return torch.cat([parts.get(i, nothing(self._shard_size, unit.widths[i])) for i in indices], 1).view(-1)

    def _all_gather(self, call: str, output: Tensor, input: Tensor) -> None:
        if self._shard_size == 1:
            output.copy_(input)
        elif self._fits_transport(input):
            with self._swapped(call, [input] * self._shard_size) as rows:
                foreach.copy_(output.view(self._shard_size, -1).unbind(), rows)
        else:
            _all_gather(output, input, group=self._process_group)

    def _reduce_scatter(self, output: Tensor, input: Tensor) -> None:
        if self._shard_size == 1:
            output.copy_(input)
        elif self._fits_transport(output):
            with self._swapped(BACKWARD, input.view(self._shard_size, -1).unbind()) as terms:
                add_in_order(terms, out=output)
        elif input.is_cpu:  # gloo's own is an all-reduce, which sends twice as much, in more hops
            add_in_order(self._all_to_all(input).unbind(), out=output)
        else:
            _reduce_scatter(output, input, group=self._process_group)

    def _fits_transport(self, part: Tensor) -> bool:
        """Whether accel's own transport can carry one such part between each two shards. On one host it is quicker."""
        is_whole_job = self._shard_size == self._mesh.topology.world_size > 1
        return is_whole_job and part.is_cpu and part.nbytes <= self.bytes_per_pair(part.device)

    @contextmanager
    def _swapped(self, call: str, parts: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Sends each process its one of `parts`, and gives the block what each has sent to this one."""
        rank, like = self._mesh.topology.rank, parts[0]
        outgoing = [() if other == rank else [part] for other, part in enumerate(parts)]
        sizes = [0 if other == rank else len(like) for other in range(len(parts))]
        with self.all_to_all(call, Exchange(outgoing, sizes, like.dtype, like.device)) as arrived:
            yield [*arrived[:rank], parts[rank], *arrived[rank + 1 :]]

    def _all_to_all(self, input: Tensor) -> Tensor:
        """Sends each process its share of `input`, and returns a row from each."""
        rows = torch.empty_like(input)
        dist.all_to_all_single(rows, input, group=self._process_group)
        return rows.view(self._shard_size, -1)


@contextmanager
def in_lockstep(
    config: Config, comm: Communicator, collectives: CollectiveScheduler, call: str, subject: object
) -> Iterator[None]:
    """With `find_unused_parameters: false`, lets one message stand for all those of a training pass.

    `subject` tells the pass from one through another model.
    """
    if collectives.is_in_lockstep is not None or comm.open_evaluations or config.find_unused_parameters:
        yield
        return
    comm.check_usable(call)
    collectives.is_in_lockstep = collectives.agree_on_lockstep(call, subject)
    try:
        yield
    finally:
        collectives.is_in_lockstep = None


def _running(message: bytes) -> bytes:
    return message if message[:1] in (_REQUEST, _ANNOUNCEMENT) else b""


def _requests(messages: ByRank[bytes]) -> _Requests:
    requests: dict[_Request, list[range]] = {}
    for ranks, message in messages.spans():
        if message[:1] == _REQUEST:
            requests.setdefault(_Request(*pickle.loads(message[1:])), []).append(ranks)
    return requests


class _Collective:
    """One unit's gather or reduction, in the form that `fully_shard` takes for a custom collective."""

    def __init__(self, unit: Unit, run: Callable[[Unit, Tensor, Tensor], None]) -> None:
        self._unit, self._run = unit, run

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self._run(self._unit, output_tensor, input_tensor)


Key = tuple[Tensor, int]  # a shard, and how often its window has been dropped
Sums = dict[Tensor, dict[int, Tensor | None]]  # by those two


class OrderedTerms:
    """Holds a term back until those of all lower ranks have come, or the turn ends without them.

    Processes that run the same layers send their terms together, so nothing waits.
    """

    def __init__(self, sums: Sums, count: int) -> None:
        self.has_repeat = False  # in this turn, a rank has sent two terms for one shard
        self._sums = sums
        self._waiting: list[dict[Key, Tensor]] = [{} for _ in range(count)]  # by rank
        self._next_rank: dict[Key, int] = {}

    def add(self, terms_by_rank: Sequence[Mapping[Key, Tensor]]) -> None:
        for rank, (terms, waiting) in enumerate(zip(terms_by_rank, self._waiting, strict=True)):
            self.has_repeat |= any(key in waiting or self._next_rank.get(key, 0) > rank for key in terms)
            waiting.update(terms)
            self._add_up(rank, [key for key in waiting if self._next_rank.get(key, 0) == rank])

    def end_turn(self) -> None:
        """Adds the terms that are still waiting."""
        for rank, waiting in enumerate(self._waiting):
            self._add_up(rank, list(waiting))
        self._next_rank, self.has_repeat = {}, False

    def forget(self, shards: Collection[Tensor]) -> None:
        self._next_rank = {key: rank for key, rank in self._next_rank.items() if key[0] not in shards}
        self._waiting = [{key: terms[key] for key in terms if key[0] not in shards} for terms in self._waiting]

    def _add_up(self, rank: int, keys: Sequence[Key]) -> None:
        terms = {key: self._waiting[rank].pop(key) for key in keys}
        sums = {(shard, drops): self._sums.setdefault(shard, {}).get(drops) for shard, drops in keys}
        if later := [key for key in keys if sums[key] is not None]:
            foreach.add_([sums[key] for key in later], [terms[key] for key in later])
        first = [key for key in keys if sums[key] is None]
        for (shard, drops), copy in zip(first, copies([terms[key] for key in first]), strict=True):
            self._sums[shard][drops] = copy
        self._next_rank |= dict.fromkeys(keys, rank + 1)
