"""Checks the fast path on a checkpoint's first job, because real weights can hold what no test did.

A path is an attention mode with a precision. Its error is measured against 16-bit arithmetic on the values that the
file holds, so a quantised file is not blamed for its own rounding.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from models.runtime import Runtime
from reelwright.catalogue.model import Model
from reelwright.job.options import ResolvedJob
from reelwright.plan.backends import Backends
from reelwright.plan.planner import Plan, make_plan
from reelwright.plan.trials import read_trials
from reelwright.render.disk_caches import block_cache
from reelwright.render.model_cache import Transformer
from shared.attention.auto import fastest
from shared.attention.router import Attention
from shared.errors import UserError
from shared.execution import Execution
from shared.kernels.plain import Kernels
from shared.kernels.select import load_kernels
from shared.measurements import read_measurements, save_error
from shared.monitor import Monitor
from shared.trial.verdicts import MATMULS
from shared.weights.header import identity
from shared.weights.precision import DTYPES, Precision

# Twice the largest error of a sound path on trained models, 0.083. `benchmarks/trained_guard.py` measures it.
LIMIT = 0.17

ErrorOf = Callable[[Plan], float]


class _NotMeasured(Exception):
    """The guard needs an error that is not on disk, and has no prompt yet to measure it with."""


class AccuracyCheck:
    """One job's check. Its checkpoints share a path, so the worst of them counts."""

    def __init__(
        self, job: ResolvedJob, model: Model, runtime: Runtime, checkpoints: Iterable[Path], monitor: Monitor
    ) -> None:
        self._job, self._model, self._monitor = job, model, monitor
        self._runtime = runtime
        self._checkpoints = list(dict.fromkeys(checkpoints))
        self._settled = False

    def recall(self, plan: Plan) -> Plan:
        """As `check`, if earlier jobs have measured all that it needs. Otherwise the plan as it is."""
        with suppress(_NotMeasured):
            return self.check(plan, None)
        return plan

    def check(self, plan: Plan, text: Tensor | None) -> Plan:
        """The plan to run. It differs only in what the job left to `auto`, and uses the same files."""
        if not self._settled:
            error_of = partial(self._error, text)
            best = min((plan, *self._rival(plan)), key=error_of)
            if error_of(best) > LIMIT:
                best = self._step_down(best, error_of)
            elif best is not plan:
                planned, kept = plan.backends.precision, best.backends.precision
                self._monitor.notice(
                    f'Precision "{kept}" is as fast as "{planned}" here, and more accurate, so it runs.'
                )
            plan, self._settled = best, True
        return plan

    def _rival(self, plan: Plan) -> Iterator[Plan]:
        if plan.backends.rival:
            yield from self._planned(plan, plan.backends.attention, plan.backends.rival)

    def _step_down(self, plan: Plan, error_of: ErrorOf) -> Plan:
        """The fastest path within the limit or, if the job's own choices allow none, the most accurate."""
        failure = (
            f"On this checkpoint, {_describe(plan.backends)} is too inaccurate "
            f"(error {error_of(plan):.0%}, limit {LIMIT:.0%})."
        )
        tried = [plan]
        for slower in self._slower_plans(plan):
            if error_of(slower) <= LIMIT:
                self._monitor.notice(f"{failure} So {_describe(slower.backends)} runs instead.")
                return slower
            tried.append(slower)
        best = min(tried, key=error_of)
        named = " and ".join(key for key in ("attention", "precision") if getattr(self._job, key) != "auto")
        way_out = f'Leave {named} at "auto"' if named else "No other path fits in memory: choose a smaller size"
        self._monitor.notice(f"{failure} The job runs with {_describe(best.backends)}, and may look wrong. {way_out}.")
        return best

    def _slower_plans(self, plan: Plan) -> Iterator[Plan]:
        """Fastest first: the other 8-bit precision, then 16-bit linears, then the same with exact attention."""
        backends, attentions, precisions = plan.backends, [plan.backends.attention], [plan.backends.precision]
        if self._job.attention == "auto":
            attentions += [fastest(read_trials(plan.machine), exact=True), "sdpa"]
        if self._job.precision == "auto" and backends.precision in MATMULS:
            precisions += [*MATMULS, backends.compute]
        _, *others = product(dict.fromkeys(attentions), dict.fromkeys(precisions))
        for attention, precision in others:
            yield from self._planned(plan, attention, precision)

    def _planned(self, plan: Plan, attention: str, precision: str) -> list[Plan]:
        """The job's plan on that path. Empty if the card cannot run it, or it does not fit."""
        changes = {"precision": precision}
        if attention != plan.backends.attention:  # naming it would also turn off the sparsity of `turbo`
            changes["attention"] = attention
        with suppress(UserError):
            return [make_plan(self._job.model_copy(update=changes), self._model, plan.machine, read_measurements())]
        return []

    def _error(self, text: Tensor | None, plan: Plan) -> float:
        backends = plan.backends
        if backends.attention == "sdpa" and backends.precision not in MATMULS:
            return 0.0  # this is the reference
        path = backends.attention, backends.precision, backends.compute, backends.fused
        shapes = backends.attention_shape, backends.matmul_shape
        errors = []
        for checkpoint in self._checkpoints:
            key = repr((identity(checkpoint), path, shapes, plan.machine.name, plan.machine.capability))
            if (error := read_measurements().errors.get(key)) is None:
                if text is None:
                    raise _NotMeasured
                error = self._measure(plan, checkpoint, text)
                save_error(key, error, backends.attention)
                self._monitor.notice(
                    f"On this checkpoint, {_describe(backends)} differs by {error:.1%} from the exact path."
                )
            errors.append(error)
        return max(errors)

    def _measure(self, plan: Plan, checkpoint: Path, text: Tensor) -> float:
        backends, device = plan.backends, torch.device(plan.machine.device)
        kernels = load_kernels(backends.fused, backends.matmul_shape)

        def opened(linears: str, converter: Kernels) -> Transformer:
            precision = Precision(DTYPES[linears], DTYPES[backends.compute])
            return self._runtime.open_transformer(checkpoint, precision, device, block_cache(), converter)

        attention = Attention(backends.attention, shape=backends.attention_shape)
        run = Execution(kernels, attention, between_blocks=self._monitor.check)
        return self._runtime.fast_path_error(
            opened(backends.precision, kernels), run, opened(backends.compute, Kernels()), text
        )


def _describe(backends: Backends) -> str:
    return f'attention "{backends.attention}" with precision "{backends.precision}"'
