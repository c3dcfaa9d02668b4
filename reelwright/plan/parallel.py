"""How the processes that torchrun started divide a job, and what rules a division out. Imports no torch."""

from dataclasses import replace

from reelwright.job.options import ResolvedJob
from reelwright.plan.machine import Machine
from reelwright.plan.schedule import phases_of
from shared.attention.modes import SPARSE
from shared.errors import UserError
from shared.parallel.layout import RING_MODES, Layout


def layout_of(job: ResolvedJob, machine: Machine) -> Layout:
    """`auto` prefers a team for each guidance pass, since those exchange nothing within a pass."""
    if not machine.ranks:
        return Layout()
    passes = {step.passes for phase in phases_of(job) for step in phase.steps} - {0}
    if machine.parallel == "guidance" and 2 not in passes:
        raise UserError('parallel "guidance" needs two passes, and guidance 1 runs one. Use --parallel auto.')
    layout = Layout(len(machine.ranks), ring=machine.parallel == "ring")
    if machine.parallel == "guidance" or (machine.parallel == "auto" and passes == {2} and layout.ranks % 2 == 0):
        layout = replace(layout, teams=2)
    _check(job, machine, layout, 2 in passes)
    return layout


def layout_notices(job: ResolvedJob, machine: Machine, layout: Layout) -> list[str]:
    notices, cards = [], {rank.device for rank in machine.ranks}
    if machine.device != "cpu" and not machine.own_cards:
        notices.append(f"{layout.ranks} ranks share {', '.join(sorted(cards))}, which is slower than one rank a card.")
    if layout.teams > 1 and any(step.passes == 1 for phase in phases_of(job) for step in phase.steps):
        notices.append('parallel "guidance" gains nothing in the steps at guidance 1. "ulysses" would.')
    return notices


def _check(job: ResolvedJob, machine: Machine, layout: Layout, is_guided: bool) -> None:
    whole = ", or let each of two ranks take a guidance pass (--parallel guidance)" * is_guided
    if machine.offload == "mmgp":
        raise UserError('offload "mmgp" cannot share the RAM among several ranks. Use --offload auto.')
    if layout.splits_tokens and job.attention in SPARSE:
        raise UserError(f'Attention "{job.attention}" needs all tokens on one rank. Run without torchrun{whole}.')
    if layout.splits_tokens and machine.graphs == "on":
        raise UserError(f"A CUDA graph cannot record the exchange of tokens between ranks. Use --graphs auto{whole}.")
    if layout.ring and job.attention not in ("auto", *RING_MODES):
        raise UserError(
            f'parallel "ring" merges by the log-sum-exp, which attention "{job.attention}" does not give. '
            f"Use --parallel ulysses, or one of: {', '.join(RING_MODES)}."
        )
