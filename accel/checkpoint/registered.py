"""The script's own objects in a checkpoint. A state is stored once, however many processes have it."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from accel.backends.base.runtime import DistributedRuntime
from accel.checkpoint import codec
from accel.checkpoint.format import check_storable
from accel.checkpoint.frozen import sums_of
from accel.comm.communicator import digest_of
from accel.errors import AccelError, NameTakenError, differ, warn
from accel.tensors import as_bytes, copy_to_cpu
from accel.torch_private import local_part

SMALL_BYTES = 2**16  # a process's tensors go with a message up to this size, and beyond it by themselves
# A copy of a model, such as its average, has these from each process's own batches. Rank 0's stand for all.
_BATCH_NORM_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Stateful(Protocol):
    """Anything that can be saved in a checkpoint."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class Collected(NamedTuple):
    """The objects' part of a checkpoint's content. Only rank 0 has the other processes'."""

    state: dict[str, Any]  # keys of state.json, encoded
    tensors: dict[str, Tensor]


class Incoming(NamedTuple):
    """The saved state of one object that this process is to get."""

    tree: Any
    tensor_names: dict[str, str]  # in the checkpoint, by their names in the tree
    saved_on: int | None  # the count of processes, if it was another and their states differed


class OwnState(NamedTuple):
    """What a checkpoint has for one process, of an object whose states differed."""

    name: str
    saved_on: int  # processes
    owner: int | None  # the first rank that had this one's state, or None if it had none
    tree: Any  # unless that is rank 0


class Registration(NamedTuple):
    obj: Stateful
    per_process: bool


class _Unclaimed(NamedTuple):
    """A state that `load` found no object for. It waits for one, and later checkpoints keep it."""

    tree: Any
    tensors: dict[str, Tensor]  # on the host
    saved_on: int | None
    source: object


class _Encoded(NamedTuple):
    pair: list[Any]  # the name and the state
    tensors: dict[str, Tensor]


class _Offer(NamedTuple):
    """What one process has under a name."""

    is_registered: bool
    digest: bytes | None  # None if rank 0's is to stand for it


class Registry:
    def __init__(self, runtime: DistributedRuntime) -> None:
        self._runtime, self._comm = runtime, runtime.accel_comm
        self.objects: dict[str, Registration] = {}
        self._unclaimed: dict[str, _Unclaimed] = {}
        # For a save after a death. By name, whether the processes' states have ever been found to differ.
        self._differs: dict[str, bool] = {}
        self._updates_to_offer = 0
        self._remembered: dict[str, _Encoded] = {}

    def add(self, name: str, obj: Stateful, *, per_process: bool) -> None:
        """Registers an object, and gives it any state that an earlier `load` found under its name."""
        if not (hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")):
            raise AccelError(
                f"register() needs state_dict and load_state_dict on '{name}'. Put plain values in extra=."
            )
        if name in self.objects and self.objects[name].obj is not obj:
            raise NameTakenError(f"Something else is already registered as '{name}'. Choose another name.")
        if (unclaimed := self._unclaimed.get(name)) is not None:
            if per_process and unclaimed.saved_on:
                raise self._other_count(name, unclaimed.saved_on, unclaimed.source)
            self._load(obj, unclaimed.tree, unclaimed.tensors)
            del self._unclaimed[name]
        self.objects[name] = Registration(obj, per_process)
        if per_process and self._comm.survival.lifeline is not None:
            self._updates_to_offer = 2  # by when the script's lines after an update have run

    def clear(self) -> None:
        self.objects.clear()
        self._unclaimed.clear()

    def collect(self, call: str) -> Collected:
        """Brings each different state to rank 0. Every process must call it."""
        comm = self._comm
        own = comm.run_or_raise_on_all(call, self._encode)
        offers = comm.run_or_raise_on_all(call, lambda: {name: self._offer(name, own[name]) for name in own})
        by_rank = comm.gather_nested(call, offers)
        names = dict.fromkeys(name for of in by_rank for name in of)
        owners = {name: _owners([of.get(name) for of in by_rank]) for name in names}
        self._tell_of_unclaimed(by_rank)
        orders = [{name: ranks[rank] for name, ranks in owners.items()} for rank in range(len(by_rank))]
        owner_of = comm.scatter(call, orders)
        own = {name: encoded for name, encoded in own.items() if owner_of[name] is not None}
        state: dict[str, Any] = {"registered": {"dict": [encoded.pair for encoded in own.values()]}}
        tensors = {key: tensor for encoded in own.values() for key, tensor in encoded.tensors.items()}
        differs = comm.broadcast_object(call, {name: any(ranks) for name, ranks in owners.items()})
        self._note_differences(differs)
        if any(differs.values()):
            sent = {name: encoded for name, encoded in own.items() if comm.rank and owner_of[name] == comm.rank}
            trees, theirs = self._bring_to_rank_0(call, sent)
            tensors |= theirs
            differing = {name: ranks for name, ranks in owners.items() if any(ranks)}
            state["registered_by_rank"] = [[name, ranks, trees.get(name, [])] for name, ranks in differing.items()]
        return Collected(state, tensors)

    def offer(self) -> dict[str, bytes | None] | None:
        """For an update's message, once after a registration: what `compare` needs of this process."""
        self._updates_to_offer -= 1
        if self._updates_to_offer:
            return None
        try:
            return {name: self._offer(name, encoded).digest for name, encoded in self._encode().items()}
        except Exception:  # which is for a save to report
            return None

    def compare(self, offers: Sequence[Mapping[str, bytes | None] | None]) -> None:
        made = [offer for offer in offers if offer]
        names = {name for offer in made for name in offer}
        self._note_differences({name: differ([offer[name] for offer in made if name in offer]) for name in names})

    def find_what_is_lost(self) -> str | None:
        """After a death, why this process's objects cannot stand for all, as the end of a sentence."""
        for name in {*self._differs, *self.objects} - self._unclaimed.keys():
            if name not in self.objects:
                return f"nothing is registered as '{name}'"
            if self.objects[name].per_process and self._differs.get(name, True):
                return f"'{name}' is not known to be alike on all processes, and the dead one's is gone"
        return None

    def remember(self) -> None:
        """Copies the states, as an update is dropped for a dead process. The script's next lines may count it."""
        with suppress(AccelError):  # which is for the save to report
            self._remembered = self._remembered or {
                name: encoded._replace(tensors={key: self._copy(tensor) for key, tensor in encoded.tensors.items()})
                for name, encoded in self._encode().items()
            }

    def take_back(self) -> None:
        """Gives each object that has changed since `remember` its state from then."""
        remembered, self._remembered = self._remembered, {}
        for name, now in self._encode().items() if remembered else ():
            if name in self.objects and name in remembered and not _are_equal(then := remembered[name], now):
                self._load(self.objects[name].obj, then.pair[1], then.tensors)

    def _copy(self, tensor: Tensor) -> Tensor:
        return tensor.detach().clone() if self._comm.is_shard(tensor) else copy_to_cpu(tensor)

    def _note_differences(self, differs: Mapping[str, bool]) -> None:
        if not self._comm.survival.has_lost:
            self._differs |= {name: now or self._differs.get(name, False) for name, now in differs.items()}

    def fit(
        self, state: Mapping[str, Any], own_states: Sequence[OwnState], saved: Mapping[str, Tensor], source: object
    ) -> dict[str, Incoming]:
        """Chooses this process's states from a checkpoint's, or raises. It changes nothing."""
        trees = {codec.outline(name, {}): (0, tree) for name, tree in state["registered"]["dict"]}
        counts = {}
        self._note_differences(dict.fromkeys(trees, False) | {own.name: True for own in own_states})
        for name, saved_on, owner, tree in own_states:
            registration = self.objects.get(name)
            if registration and not registration.per_process:
                continue
            if saved_on != self._comm.world_size:
                if registration:
                    raise self._other_count(name, saved_on, source)
                counts[name] = saved_on
            elif owner is None:
                trees.pop(name, None)
            elif owner:
                trees[name] = owner, tree

        def stored_name(owner: int, key: str) -> str:  # a shard is stored once, in full
            return of_rank(owner, key) if of_rank(owner, key) in saved else key

        return {
            name: Incoming(tree, {key: stored_name(owner, key) for key in codec.tensor_names(tree)}, counts.get(name))
            for name, (owner, tree) in trees.items()
        }

    def shard_owners(self, incoming: Mapping[str, Incoming], saved: Mapping[str, Tensor]) -> dict[Tensor, Tensor]:
        """For the saved tensors that are shards in a registered object, those shards."""
        found: dict[Tensor, Tensor] = {}
        for name in self.objects.keys() & incoming.keys():
            outline = codec.outline(incoming[name].tree, _tensors_of(incoming[name], saved))
            found |= self._shards_for(outline, self.objects[name].obj)
        return found

    def restore(self, incoming: Mapping[str, Incoming], saved: Mapping[str, Tensor], source: object) -> None:
        states = {name: (state.tree, _tensors_of(state, saved)) for name, state in incoming.items()}
        unclaimed = [name for name in incoming if name not in self.objects]
        self._unclaimed = {name: _Unclaimed(*states[name], incoming[name].saved_on, source) for name in unclaimed}
        for name, registration in self.objects.items():
            if name in incoming:
                self._load(registration.obj, *states[name])
            else:
                held = f" It holds {', '.join(map(repr, unclaimed))}, should that be its old name." if unclaimed else ""
                warn(f"'{name}' is not in the checkpoint, so it starts from the state that it has now.{held}")

    def _load(self, obj: Stateful, tree: Any, tensors: Mapping[str, Tensor]) -> None:
        """A tensor goes to the device if it was saved from one, or if the object has the same one there now."""
        device, own = self._runtime.device, {}
        if device.type != "cpu" or self._comm.topology.is_sharded:
            with suppress(AttributeError):  # it may get its first state from this load
                own = dict(_pairs(codec.outline(tree, tensors), obj.state_dict()))

        def place(name: str) -> Tensor:
            if self._comm.is_shard(saved := tensors[name]):
                return saved
            if self._comm.is_shard(like := own.get(saved, saved)):
                return self._as_shard(saved, like)
            return saved.to(device) if like.device == device else codec.placed(tensors, device)(name)

        obj.load_state_dict(codec.decode(tree, place))

    def _encode(self) -> dict[str, _Encoded]:
        waiting = {name: state for name, state in self._unclaimed.items() if not state.saved_on}
        tensors = {key: tensor for state in waiting.values() for key, tensor in state.tensors.items()}
        encoded = {}
        for name, registration in self.objects.items():
            (pair,) = codec.encode({name: registration.obj.state_dict()}, "registered", tensors)["dict"]
            encoded[name] = _Encoded(pair, {key: tensors[key] for key in codec.tensor_names(pair)})
        check_storable(tensors)
        as_loaded = {name: [codec.encode(name, "registered", {}), state.tree] for name, state in waiting.items()}
        return encoded | {name: _Encoded(pair, waiting[name].tensors) for name, pair in as_loaded.items()}

    def _offer(self, name: str, encoded: _Encoded) -> _Offer:
        registration, whole = self.objects.get(name), self._without_shards(encoded)
        if self._comm.world_size == 1 or (registration and not registration.per_process):
            return _Offer(registration is not None, None)
        compared = [
            whole[key] for key in whole if not key.removesuffix(codec.ON_DEVICE).endswith(_BATCH_NORM_STATISTICS)
        ]
        on_device = dict.fromkeys(tensor for tensor in compared if tensor.is_floating_point() and not tensor.is_cpu)
        checksums = [_checksum(tensor) for tensor in compared if tensor not in on_device]
        layout = [(tensor.shape, tensor.dtype) for tensor in compared]
        digest = digest_of((encoded.pair, layout, checksums, sums_of(self._runtime, [*on_device])))
        return _Offer(registration is not None, digest)

    def _bring_to_rank_0(
        self, call: str, sent: Mapping[str, _Encoded]
    ) -> tuple[dict[str, list[Any]], dict[str, Tensor]]:
        """The states that the other processes have sent: by name a list of [rank, tree], and their tensors."""
        comm = self._comm
        own_tensors = {
            of_rank(comm.rank, key): tensor
            for encoded in sent.values()
            for key, tensor in self._without_shards(encoded).items()
        }
        is_large = sum(tensor.nbytes for tensor in own_tensors.values()) > SMALL_BYTES
        message = {name: encoded.pair[1] for name, encoded in sent.items()}, None if is_large else own_tensors
        trees: dict[str, list[Any]] = {}
        tensors: dict[str, Tensor] = {}
        large = []
        for rank, (their_trees, their_tensors) in enumerate(comm.gather_nested(call, message)):
            tensors |= their_tensors or {}
            large += [rank] if their_tensors is None else []
            for name, tree in their_trees.items():
                trees.setdefault(name, []).append([rank, tree])
        for rank in comm.broadcast_object(call, large):
            tensors |= comm.hand_over(call, lambda: own_tensors, rank, 0)
        return trees, tensors

    def _tell_of_unclaimed(self, offers: list[dict[str, _Offer]]) -> None:
        if self._comm.rank != 0:
            return
        for name, unclaimed in self._unclaimed.items():
            if not any(name in offered and offered[name].is_registered for offered in offers):
                left_out = f"It was saved on {unclaimed.saved_on} processes, so new checkpoints leave it out"
                outcome = left_out if unclaimed.saved_on else "Its state stays in memory, and in new checkpoints"
                warn(f"'{name}' is in the checkpoint that was loaded, and nothing is registered as that. {outcome}.")

    def _without_shards(self, encoded: _Encoded) -> dict[str, Tensor]:
        return {key: tensor for key, tensor in encoded.tensors.items() if not self._comm.is_shard(tensor)}

    def _shards_for(self, state: Any, obj: Stateful) -> dict[Tensor, Tensor]:
        pairs = _pairs(state, obj.state_dict()) if self._comm.topology.is_sharded else ()
        return {saved: own for saved, own in pairs if self._comm.is_shard(own)}

    def _as_shard(self, saved: Tensor, own: Tensor) -> Tensor:
        """A whole tensor, as `load` would have handed it to an object that was registered then."""
        sharding = self._runtime.accel_sharding
        if saved.shape != own.shape or (shard := sharding.empty_shard_like(own, saved.dtype)) is None:
            return saved
        sharding.destination(shard).fill_from(saved)
        return shard

    def _other_count(self, name: str, count: int, source: object) -> AccelError:
        return AccelError(
            f"'{name}' had a different state on each of the {count} processes that saved {source}, and this run has "
            f"{self._comm.world_size}. Resume on {count}, or to give every process rank 0's state, register it with "
            "per_process=False (on a hook, set that attribute)."
        )


def not_for_this_process(incoming: Mapping[str, Incoming], saved: Mapping[str, Tensor]) -> set[Tensor]:
    """The saved tensors of rank 0's states, where this process has its own."""
    wanted = {stored for state in incoming.values() for stored in state.tensor_names.values()}
    return {tensor for name, tensor in saved.items() if name.startswith("registered") and name not in wanted}


def _owners(offers: list[_Offer | None]) -> list[int | None]:
    """For each process, the first one with the same state, or None if it has none."""
    if any(offer and offer.is_registered for offer in offers):  # what only waits on the others is out of date
        offers = [offer if offer and offer.is_registered else None for offer in offers]
    first: dict[bytes | None, int] = {}
    return [first.setdefault(offer.digest, rank) if offer else None for rank, offer in enumerate(offers)]


def _are_equal(one: _Encoded, other: _Encoded) -> bool:
    def checksums(encoded: _Encoded) -> list[int]:
        return [_checksum(local_part(tensor).detach()) for tensor in encoded.tensors.values()]

    return one.pair == other.pair and checksums(one) == checksums(other)


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(as_bytes(tensor.cpu()).numpy().data) if tensor.numel() else 0


def of_rank(rank: int, key: str) -> str:
    return f"rank-{rank}/{key}"


def _tensors_of(incoming: Incoming, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: saved[stored] for key, stored in incoming.tensor_names.items()}


def _pairs(saved: Any, own: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """The tensors that are at the same place in both."""
    if isinstance(saved, Tensor) and isinstance(own, Tensor):
        yield saved, own
    elif isinstance(saved, Mapping) and isinstance(own, Mapping):
        yield from (pair for key in saved.keys() & own.keys() for pair in _pairs(saved[key], own[key]))
    elif isinstance(saved, list | tuple) and isinstance(own, list | tuple):
        yield from (pair for parts in zip(saved, own, strict=False) for pair in _pairs(*parts))
