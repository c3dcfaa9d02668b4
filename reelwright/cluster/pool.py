"""The actors: one for each GPU, checked before it gets work, and replaced if it dies."""

import os
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError, RayTaskError
from ray.util import ActorPool
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from reelwright.cluster import actor
from reelwright.plan.machine import Machine
from shared.errors import UserError

MAX_CRASHES = 3  # different jobs in a row that may die on one card before the card is blamed
FOR_STRAGGLERS, FOR_ANYONE = 20, 120  # seconds to wait for workers to start
STATUS_GROUP = "status"  # the concurrency group that answers during a job


@dataclass(eq=False)
class Slot:
    """Room for one worker on a host. It outlasts the actors that fill it."""

    name: str
    node: str
    workers_on_host: int  # the slots on its host, with itself
    threads: str
    actor: Any = None
    machine: Machine | None = None
    crashed_jobs: set[int] = field(default_factory=set)


class WorkerPool:
    def __init__(
        self, count: int | None, flags: Mapping[str, Any], own: Mapping[str, Any], say: Callable[[str], None]
    ) -> None:
        """`flags` are settings that override each host's. `own` is what `connected` yields."""
        nodes = [node for node in ray.nodes() if node["Alive"]]
        self._on_gpus = flags["device"] != "cpu" and any(node["Resources"].get("GPU") for node in nodes)
        if flags["device"] == "cuda" and not self._on_gpus:
            raise UserError('device "cuda" is not there: Ray finds no GPU. Check the driver, or use --device cpu.')
        self._flags = {**flags, "device": "auto" if self._on_gpus else "cpu"}
        self._own, self._say, self._release = own, say, actor.release()
        ray.cloudpickle.register_pickle_by_value(actor)
        self._class = ray.remote(concurrency_groups={STATUS_GROUP: 1})(actor.Actor)
        self._starting: dict[Any, Slot] = {}
        self._ram: dict[str, int] = {}  # a worker's share, by node
        self.actors = ActorPool([])
        self.working: list[Slot] = []
        for slot in slots_on(nodes, "GPU" if self._on_gpus else "CPU", count):
            self._start_actor(slot)

    def wait_for_workers(self) -> None:
        """Raises UserError if any worker is unfit."""
        if not ray.wait(list(self._starting), timeout=FOR_ANYONE)[0]:
            raise UserError(f"No Ray worker started within {FOR_ANYONE} s. See what holds the cluster: ray status")
        for answer in ray.wait(list(self._starting), num_returns=len(self._starting), timeout=FOR_STRAGGLERS)[0]:
            self._admit(answer)
        for slot in self._starting.values():
            self._say(f"Notice: {slot.name} has not started yet. It joins once Ray has room for it.")

    def add_started_workers(self) -> bool:
        """Waits only if there is no worker at all. Returns whether there is one."""
        deadline = time.monotonic() + FOR_ANYONE
        while self._starting:
            patience = 0 if self.working else max(deadline - time.monotonic(), 0)
            if not (ready := ray.wait(list(self._starting), timeout=patience)[0]):
                break
            try:
                self._admit(ready[0])
            except UserError as error:
                self._say(f"Notice: {error}")
        return bool(self.working)

    def remove_failed(self, error: RayError) -> Slot:
        """Whose call the pool has just failed with this error."""
        if isinstance(error, ActorDiedError):
            slot = next(slot for slot in self.working if slot.actor._actor_id.hex() == error.actor_id)
        else:  # killed for memory, or cut off: the pool takes it for alive, and has put it on top of the idle ones
            idle = self.actors.pop_idle()
            slot = next(slot for slot in self.working if slot.actor is idle)
        self.working.remove(slot)
        ray.kill(slot.actor)
        return slot

    def replace(self, slot: Slot, job: int) -> None:
        slot.crashed_jobs.add(job)
        if len(slot.crashed_jobs) < MAX_CRASHES:
            self._start_actor(slot)
        else:
            self._say(f"Notice: {slot.name} is not started again: it died on {MAX_CRASHES} jobs in a row.")

    def close(self) -> None:
        closing = [slot.actor.close.options(concurrency_group=STATUS_GROUP).remote() for slot in self.working]
        ray.wait(closing, num_returns=len(closing), timeout=2)

    def _start_actor(self, slot: Slot) -> None:
        slot.actor = self._class.options(
            num_gpus=int(self._on_gpus),
            num_cpus=int(not self._on_gpus),
            scheduling_strategy=NodeAffinitySchedulingStrategy(slot.node, soft=False),
        ).remote(slot.threads, **self._own)
        self._starting[slot.actor.release.remote()] = slot

    def _admit(self, answer: Any) -> None:
        slot = self._starting.pop(answer)
        try:
            self._check(ray.get(answer))
            machine = ray.get(slot.actor.open.remote(self._flags, slot.workers_on_host, self._ram.get(slot.node)))
        except (UserError, RayError) as error:
            ray.kill(slot.actor)
            raise UserError(f"{slot.name} cannot work. {cause_of(error)}") from error
        slot.machine = machine
        self._ram.setdefault(slot.node, machine.budget.ram)
        self.working.append(slot)
        self.actors.push(slot.actor)

    def _check(self, theirs: tuple[str, str] | None) -> None:
        way_out = "Install this one where Ray runs on that host, or put its checkout on PYTHONPATH before `ray start`."
        if not theirs:
            raise UserError(f"Its Python has no Reelwright. {way_out}")
        if not self._release or theirs[1] != self._release[1]:
            raise UserError(f'It has another version of Reelwright, in "{theirs[0]}". {way_out}')


def slots_on(nodes: list[dict[str, Any]], resource: str, count: int | None) -> list[Slot]:
    """Spread evenly over the hosts. Without a count: every GPU, or one worker with all of a host's cores."""
    room = sorted(
        (turn, index) for index, node in enumerate(nodes) for turn in range(int(node["Resources"].get(resource, 0)))
    )
    if len(room) < (count or 1):
        raise UserError(f"{count or 1} workers need a {resource} each, and Ray has {len(room)}. Lower --ray-workers.")
    taken = room[:count] if count or resource == "GPU" else [(turn, index) for turn, index in room if not turn]
    on_host = Counter(index for _, index in taken)
    slots = []
    for number, (_, index) in enumerate(taken, start=1):
        node, workers_on_host = nodes[index], on_host[index]
        threads = os.environ.get("OMP_NUM_THREADS") or max(int(node["Resources"].get("CPU", 0)) // workers_on_host, 1)
        slots.append(
            Slot(f"Worker {number} on {node['NodeManagerHostname']}", node["NodeID"], workers_on_host, str(threads))
        )
    return slots


def cause_of(error: BaseException) -> str:
    """In a line. Ray prints the whole story itself."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    first = str(cause).strip().partition("\n")[0]
    return str(cause) if isinstance(cause, UserError) else f"{type(cause).__name__}: {first}"
