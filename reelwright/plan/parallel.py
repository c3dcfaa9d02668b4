"""How the processes (ranks) that torchrun started divide a job, and what rules a division out."""

from reelwright.job.options import ResolvedJob
from reelwright.plan.machine import Machine
from reelwright.plan.schedule import phases_of
from shared.attention.modes import SPARSE
from shared.errors import UserError
from shared.parallel.layout import RING_MODES, Layout


def layout_of(job: ResolvedJob, machine: Machine) -> Layout:
    """How the ranks divide the job.

    `auto` prefers to give each CFG pass to half of the ranks (a team), as the halves do not communicate within a pass.
    """
    if not machine.ranks:
        return Layout()
    ranks = len(machine.ranks)
    pass_counts = _pass_counts(job)
    has_guidance = 2 in pass_counts
    if machine.parallel == "guidance" and not has_guidance:
        raise UserError('parallel "guidance" needs two passes, and guidance 1 runs one. Use --parallel auto.')
    suits_two_teams = pass_counts == {2} and ranks % 2 == 0
    two_teams = machine.parallel == "guidance" or (machine.parallel == "auto" and suits_two_teams)
    layout = Layout(ranks, teams=2 if two_teams else 1, ring=machine.parallel == "ring")
    _check(job, machine, layout, has_guidance)
    return layout


def layout_notices(job: ResolvedJob, machine: Machine, layout: Layout) -> list[str]:
    """Warnings about a layout that works but wastes time."""
    notices = []
    if machine.device != "cpu" and not machine.own_cards:
        cards = sorted({rank.device for rank in machine.ranks})
        notices.append(f"{layout.ranks} ranks share {', '.join(cards)}, which is slower than one rank a card.")
    if layout.teams > 1 and 1 in _pass_counts(job):
        notices.append('parallel "guidance" gains nothing in the steps at guidance 1. "ulysses" would.')
    return notices


def describe_ranks(machine: Machine, layout: Layout) -> str:
    """The number of ranks, their devices and their layout."""
    devices = ", ".join(rank.device for rank in machine.ranks)
    return f"{len(machine.ranks)} ({devices}), with {layout.describe()}"


def _pass_counts(job: ResolvedJob) -> set[int]:
    """The numbers of transformer passes that the job's steps take: 2 with guidance, 1 without."""
    return {step.passes for phase in phases_of(job) for step in phase.steps if step.passes}


def _check(job: ResolvedJob, machine: Machine, layout: Layout, has_guidance: bool) -> None:
    """Raises UserError if the job or the settings cannot work with this layout."""
    or_by_pass = ", or let each of two ranks take a guidance pass (--parallel guidance)" if has_guidance else ""
    if machine.offload == "mmgp":
        raise UserError('offload "mmgp" cannot share the RAM among several ranks. Use --offload auto.')
    if layout.splits_tokens and job.attention in SPARSE:
        raise UserError(f'Attention "{job.attention}" needs all tokens on one rank. Run without torchrun{or_by_pass}.')
    if layout.splits_tokens and machine.graphs == "on":
        raise UserError(
            f"A CUDA graph cannot record the exchange of tokens between ranks. Use --graphs auto{or_by_pass}."
        )
    if layout.ring and job.attention not in ("auto", *RING_MODES):
        raise UserError(
            f'parallel "ring" merges by the log-sum-exp, which attention "{job.attention}" does not give. '
            f"Use --parallel ulysses, or one of: {', '.join(RING_MODES)}."
        )
