"""The pool of Ray workers."""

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

MAX_CRASHES = 3  # a slot is given up once its actors have died on this many different jobs in a row
FIRST_WORKER_TIMEOUT = 120  # seconds to wait for any worker to start
OTHER_WORKERS_TIMEOUT = 20  # seconds to wait for the rest, before the batch starts without them
STATUS_GROUP = "status"  # the actor's concurrency group for calls that must be answered during a job


@dataclass(eq=False)
class Slot:
    """A place for one worker on a host. If its actor dies, a new one takes the same slot."""

    name: str
    node: str
    workers_on_host: int  # including this one
    threads: str
    actor: Any = None
    machine: Machine | None = None
    crashed_jobs: set[int] = field(default_factory=set)  # the jobs that its actors died on, since it last finished one


class WorkerPool:
    """An actor for each GPU. Each is checked before it gets work, and replaced if it dies."""

    def __init__(
        self, count: int | None, flags: Mapping[str, Any], environment: Mapping[str, Any], say: Callable[[str], None]
    ) -> None:
        """`flags` are settings that override each host's. `environment` is what `connected` yields."""
        nodes = [node for node in ray.nodes() if node["Alive"]]
        self._on_gpus = flags["device"] != "cpu" and any(node["Resources"].get("GPU") for node in nodes)
        if flags["device"] == "cuda" and not self._on_gpus:
            raise UserError('device "cuda" is not there: Ray finds no GPU. Check the driver, or use --device cpu.')
        self._flags = {**flags, "device": "auto" if self._on_gpus else "cpu"}
        self._environment = environment
        self._say = say
        self._release = actor.release()
        ray.cloudpickle.register_pickle_by_value(actor)
        self._class = ray.remote(concurrency_groups={STATUS_GROUP: 1})(actor.Actor)
        self._starting: dict[Any, Slot] = {}  # by the actor's first call, which returns once it is up
        self._ram: dict[str, int] = {}  # a worker's share, by node
        self.actors = ActorPool([])
        self.working: list[Slot] = []
        for slot in slots_on(nodes, "GPU" if self._on_gpus else "CPU", count):
            self._start_actor(slot)

    def wait_for_workers(self) -> None:
        """Waits for the workers to start. Raises UserError if none does, or if one cannot work."""
        if not ray.wait(list(self._starting), timeout=FIRST_WORKER_TIMEOUT)[0]:
            raise UserError(
                f"No Ray worker started within {FIRST_WORKER_TIMEOUT} s. See what holds the cluster: ray status"
            )
        ready, _ = ray.wait(list(self._starting), num_returns=len(self._starting), timeout=OTHER_WORKERS_TIMEOUT)
        for answer in ready:
            self._admit(answer)
        for slot in self._starting.values():
            self._say(f"Notice: {slot.name} has not started yet. It joins once Ray has room for it.")

    def add_started_workers(self) -> bool:
        """Adds the workers that have started since, and returns whether the pool has any.

        It waits only if the pool is empty.
        """
        deadline = time.monotonic() + FIRST_WORKER_TIMEOUT
        while self._starting:
            timeout = 0 if self.working else max(deadline - time.monotonic(), 0)
            ready, _ = ray.wait(list(self._starting), timeout=timeout)
            if not ready:
                break
            try:
                self._admit(ready[0])
            except UserError as error:
                self._say(f"Notice: {error}")
        return bool(self.working)

    def remove_failed(self, error: RayError) -> Slot:
        """Finds the worker whose call has just raised this error, stops it, and returns its slot."""
        if isinstance(error, ActorDiedError):
            slot = next(slot for slot in self.working if slot.actor._actor_id.hex() == error.actor_id)
        else:
            # It was killed for memory, or is unreachable. `ActorPool` thinks it is alive, and has just made it idle.
            idle = self.actors.pop_idle()
            slot = next(slot for slot in self.working if slot.actor is idle)
        self.working.remove(slot)
        ray.kill(slot.actor)
        return slot

    def replace(self, slot: Slot, job: int) -> None:
        """Starts a new actor in a slot whose last one died on `job`, unless that has happened too often."""
        slot.crashed_jobs.add(job)
        if len(slot.crashed_jobs) < MAX_CRASHES:
            self._start_actor(slot)
        else:
            self._say(f"Notice: {slot.name} is not started again: it died on {MAX_CRASHES} jobs in a row.")

    def close(self) -> None:
        """Asks the workers to delete their temporary files."""
        closing = [slot.actor.close.options(concurrency_group=STATUS_GROUP).remote() for slot in self.working]
        ray.wait(closing, num_returns=len(closing), timeout=2)

    def _start_actor(self, slot: Slot) -> None:
        slot.actor = self._class.options(
            num_gpus=int(self._on_gpus),
            num_cpus=int(not self._on_gpus),
            scheduling_strategy=NodeAffinitySchedulingStrategy(slot.node, soft=False),
        ).remote(slot.threads, **self._environment)
        self._starting[slot.actor.release.remote()] = slot

    def _admit(self, answer: Any) -> None:
        """Checks an actor that has started, opens its worker, and adds it to the pool."""
        slot = self._starting.pop(answer)
        try:
            self._check_release(ray.get(answer))
            machine = ray.get(slot.actor.open.remote(self._flags, slot.workers_on_host, self._ram.get(slot.node)))
        except (UserError, RayError) as error:
            ray.kill(slot.actor)
            raise UserError(f"{slot.name} cannot work. {cause_of(error)}") from error
        slot.machine = machine
        self._ram.setdefault(slot.node, machine.budget.ram)
        self.working.append(slot)
        self.actors.push(slot.actor)

    def _check_release(self, theirs: tuple[str, str] | None) -> None:
        """Refuses a host whose Reelwright is missing, or is not the same code as ours."""
        way_out = "Install this one where Ray runs on that host, or put its checkout on PYTHONPATH before `ray start`."
        if not theirs:
            raise UserError(f"Its Python has no Reelwright. {way_out}")
        if not self._release or theirs[1] != self._release[1]:
            raise UserError(f'It has another version of Reelwright, in "{theirs[0]}". {way_out}')


def slots_on(nodes: list[dict[str, Any]], resource: str, count: int | None) -> list[Slot]:
    """`count` slots, spread evenly over the hosts. The default is one a GPU, or without GPUs one a host."""
    # Each place is (its rank on the host, the host's index). Sorting deals them out to the hosts in turn.
    places = []
    for index, node in enumerate(nodes):
        capacity = int(node["Resources"].get(resource, 0))
        places += [(rank, index) for rank in range(capacity)]
    places.sort()
    needed = count or 1
    if len(places) < needed:
        raise UserError(f"{needed} workers need a {resource} each, and Ray has {len(places)}. Lower --ray-workers.")
    if count or resource == "GPU":
        hosts = [index for _, index in places[:count]]
    else:
        hosts = [index for rank, index in places if rank == 0]
    workers_on = Counter(hosts)
    slots = []
    for number, index in enumerate(hosts, start=1):
        node = nodes[index]
        cores = int(node["Resources"].get("CPU", 0))
        threads = os.environ.get("OMP_NUM_THREADS") or max(cores // workers_on[index], 1)
        name = f"Worker {number} on {node['NodeManagerHostname']}"
        slots.append(Slot(name, node["NodeID"], workers_on[index], str(threads)))
    return slots


def cause_of(error: BaseException) -> str:
    """An error's cause in one line. Ray prints the traceback itself."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    first = str(cause).strip().partition("\n")[0]
    return str(cause) if isinstance(cause, UserError) else f"{type(cause).__name__}: {first}"
