"""Checks the 8-bit path on a checkpoint's first job, because real weights can hold what no test did."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from models.wan.fidelity import difference
from models.wan.loading import LoadedTransformer
from models.wan.state import Execution
from reelwright.caches import block_cache, guard_cache
from reelwright.catalogue import Model
from reelwright.demand import BYTES
from reelwright.job import ResolvedJob
from reelwright.plan import Plan, make_plan
from shared.attention.router import Attention
from shared.kernels.select import load_kernels
from shared.monitor import Monitor
from shared.weights.header import identity
from shared.weights.precision import DTYPES, Precision

GARBAGE = 0.5  # healthy 8-bit arithmetic gives about 0.05, and unrelated output 1.4


def guarded(plan: Plan, job: ResolvedJob, model: Model, checkpoint: Path, text: Tensor, monitor: Monitor) -> Plan:
    """The plan itself or, if its arithmetic gives garbage here, the one for `quality: exact`."""
    choices = plan.choices
    if choices.attention == "sdpa" and BYTES[choices.precision] > 1:
        return plan
    path = f'attention "{choices.attention}" with precision "{choices.precision}"'
    key = identity(checkpoint), replace(choices, notices=(), sparse=None), plan.machine.name, torch.__version__
    if not (record := guard_cache().get(key)):
        record = {"difference": torch.tensor(_measure(plan, model, checkpoint, text, monitor))}
        guard_cache().put(key, record)
        monitor.notice(f"On this checkpoint, {path} differs by {float(record['difference']):.1%} from the exact path.")
    if (error := float(record["difference"])) <= GARBAGE:
        return plan
    exact = make_plan(job.model_copy(update={"quality": "exact"}), model, plan.machine)
    kept = (exact.choices.attention, exact.choices.precision) == (choices.attention, choices.precision)
    outcome = "It runs as you asked; try auto" if kept else "So what was left to auto runs exactly"
    monitor.notice(f"On this checkpoint, {path} gives garbage (error {error:.0%}, limit {GARBAGE:.0%}). {outcome}.")
    return plan if kept else exact


def _measure(plan: Plan, model: Model, checkpoint: Path, text: Tensor, monitor: Monitor) -> float:
    choices, device = plan.choices, torch.device(plan.machine.device)

    def opened(linears: str) -> LoadedTransformer:
        precision = Precision(DTYPES[linears], DTYPES[choices.compute])
        return LoadedTransformer(checkpoint, model.config, precision, device, block_cache())

    run = Execution(load_kernels(choices.fused), Attention(choices.attention), between_blocks=monitor.check)
    return difference(opened(choices.precision), run, opened(choices.compute), text)
