"""The accuracy check: compares the fast path with the exact one on a checkpoint's first job.

Real weights can have outliers that tests lack. A path is an attention mode together with a precision. Its error is
measured against 16-bit arithmetic on the values that the file holds, so a quantised file is not blamed for its own
rounding.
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

# Twice the largest error of a correct path on trained models, 0.083.
# `benchmarks/trained_accuracy_check.py` measures it.
LIMIT = 0.17

ErrorOf = Callable[[Plan], float]


class _NotMeasured(Exception):
    """Raised when a path's error is not on disk and cannot be measured yet, because no prompt has been encoded."""


class AccuracyCheck:
    """The accuracy check of one job. With two experts, the larger error counts, as both use the same path."""

    def __init__(
        self, job: ResolvedJob, model: Model, runtime: Runtime, checkpoints: Iterable[Path], monitor: Monitor
    ) -> None:
        self._job = job
        self._model = model
        self._runtime = runtime
        self._checkpoints = list(dict.fromkeys(checkpoints))
        self._monitor = monitor
        self._is_done = False

    def recall(self, plan: Plan) -> Plan:
        """As `check`, if earlier jobs have measured all that it needs. Otherwise returns the plan unchanged."""
        with suppress(_NotMeasured):
            return self.check(plan, None)
        return plan

    def check(self, plan: Plan, text: Tensor | None) -> Plan:
        """Returns `plan` if its path is accurate enough, or else a more accurate plan.

        That plan uses the same files, and changes only options that the job left at `auto`.
        """
        if self._is_done:
            return plan
        error_of = partial(self._error, text)
        candidates = [plan]
        if plan.backends.rival:  # the other 8-bit precision, if it is as fast on this card
            rival = self._replanned(plan, plan.backends.attention, plan.backends.rival)
            if rival:
                candidates.append(rival)
        best = min(candidates, key=error_of)
        if error_of(best) > LIMIT:
            best = self._fall_back(best, error_of)
        elif best is not plan:
            self._monitor.notice(
                f'Precision "{best.backends.precision}" is as fast as "{plan.backends.precision}" here, and more '
                "accurate, so it runs."
            )
        self._is_done = True
        return best

    def _fall_back(self, plan: Plan, error_of: ErrorOf) -> Plan:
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
        """Fallbacks, fastest first: the other 8-bit precision, 16-bit linears, then each with exact attention."""
        backends = plan.backends
        attentions = [backends.attention]
        precisions = [backends.precision]
        if self._job.attention == "auto":
            attentions += [fastest(read_trials(plan.machine), exact=True), "sdpa"]
        if self._job.precision == "auto" and backends.precision in MATMULS:
            precisions += [*MATMULS, backends.compute]
        paths = list(product(dict.fromkeys(attentions), dict.fromkeys(precisions)))
        for attention, precision in paths[1:]:  # the first is the plan's own
            if slower := self._replanned(plan, attention, precision):
                yield slower

    def _replanned(self, plan: Plan, attention: str, precision: str) -> Plan | None:
        """The job's plan on another path, or None if the card cannot run it or it does not fit."""
        changes = {"precision": precision}
        if attention != plan.backends.attention:  # naming it would also turn off the sparsity of `turbo`
            changes["attention"] = attention
        try:
            return make_plan(self._job.model_copy(update=changes), self._model, plan.machine, read_measurements())
        except UserError:
            return None

    def _error(self, text: Tensor | None, plan: Plan) -> float:
        """The largest error of the plan's path on any checkpoint. Each is measured once, and then kept on disk."""
        backends = plan.backends
        if backends.attention == "sdpa" and backends.precision not in MATMULS:
            return 0.0  # this is the reference
        path = (backends.attention, backends.precision, backends.compute, backends.fused)
        shapes = (backends.attention_shape, backends.matmul_shape)
        errors = []
        for checkpoint in self._checkpoints:
            key = repr((identity(checkpoint), path, shapes, plan.machine.name, plan.machine.capability))
            error = read_measurements().errors.get(key)
            if error is None:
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
        """Runs a checkpoint's first blocks on the plan's path and on the exact one."""
        backends = plan.backends
        device = torch.device(plan.machine.device)
        kernels = load_kernels(backends.fused, backends.matmul_shape)

        def opened(linears: str, converter: Kernels) -> Transformer:
            precision = Precision(DTYPES[linears], DTYPES[backends.compute])
            return self._runtime.open_transformer(checkpoint, precision, device, block_cache(), converter)

        attention = Attention(backends.attention, shape=backends.attention_shape)
        execution = Execution(kernels, attention, between_blocks=self._monitor.check)
        fast = opened(backends.precision, kernels)
        exact = opened(backends.compute, Kernels())
        return self._runtime.fast_path_error(fast, execution, exact, text)


def _describe(backends: Backends) -> str:
    return f'attention "{backends.attention}" with precision "{backends.precision}"'
