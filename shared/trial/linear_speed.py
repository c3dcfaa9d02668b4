"""Times a 14B model's linear in each precision, input quantisation included, and tunes its launch shape."""

from time import perf_counter

import torch
from torch import Tensor

from shared.attention.card import capability_of
from shared.attention.registry import describe
from shared.kernels.plain import FP8, Encoding, LowRank, quantise
from shared.kernels.rotation import group_for
from shared.kernels.select import load_kernels
from shared.kernels.target import MatmulShape, matmul_shapes
from shared.measurements import Timing, Verdict
from shared.trial.judging import checked_error
from shared.trial.recording import check_recorded
from shared.trial.timing import Wait, Work, compile_each, no_wait, race, winner
from shared.trial.verdicts import MATMULS, OLDEST_CARD, SIXTEEN_BITS

ROWS = 8190
WIDTH = 5120
RANK = 64  # of the LoRA
CALLS = 4  # in one timed run, so that the first launch's delay counts for little
CHECKED_ROWS = 256
LIMIT = 0.08  # the largest relative error that passes; fp8 costs 0.04
CONTENDING = 1.25  # a precision that takes this many times as long as the fastest is not worth tuning
TUNING_SECONDS = 7.0  # the time allowed for compiling other launch shapes
ENCODINGS = {"int8": Encoding(torch.int8, group_for(WIDTH)), "fp8": Encoding(FP8)}

Candidate = tuple[str, MatmulShape | None]  # a precision, and its matmul's launch shape


class _Linear:
    """One set of weights and inputs, in each precision."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.x = torch.randn(ROWS, WIDTH, device=device, dtype=dtype)
        self.weight = torch.randn(WIDTH, WIDTH, device=device, dtype=dtype) / WIDTH**0.5
        self.bias = torch.randn(WIDTH, device=device, dtype=dtype)
        self.out = torch.empty_like(self.x)
        self.expected = self.in_sixteen_bits()[-CHECKED_ROWS:].clone()

    def in_sixteen_bits(self) -> Tensor:
        for _ in range(CALLS):
            torch.addmm(self.bias, self.x, self.weight.t(), out=self.out)
        return self.out

    def in_eight_bits(self, candidate: Candidate, lora: LowRank | None = None) -> Work:
        """Compiles and checks one candidate, and returns the function to time."""
        precision, shape = candidate
        kernels = load_kernels(True, shape)
        encoding = ENCODINGS[precision]
        weight = quantise(self.weight, *encoding)

        def work() -> Tensor:
            for _ in range(CALLS):
                kernels.scaled_matmul(kernels.quantise(self.x, encoding), weight, self.bias, self.out, lora)
            return self.out

        self.out.zero_()  # it holds the last candidate's result
        expected = self.expected if lora is None else self.expected + lora.narrow[-CHECKED_ROWS:] @ lora.up.t()
        checked_error(work()[-CHECKED_ROWS:], expected, LIMIT, "a large linear")
        return work

    def confirm(self, candidate: Candidate) -> Work:
        """Tries a winner in a CUDA graph, and with a LoRA, whose build of the kernel may need more shared memory."""
        narrow, up = (self.x.new_empty(rows, RANK).normal_() for rows in (ROWS, WIDTH))
        work = self.in_eight_bits(candidate, LowRank(narrow / RANK**0.5, up))
        check_recorded(lambda: {"a large linear": work()[-CHECKED_ROWS:].clone()})
        return work


def try_linear_speed(device: torch.device, dtype: torch.dtype, wait: Wait = no_wait) -> Verdict:
    """Times each precision in its default launch shape, and then the faster ones in their other shapes."""
    capability = capability_of(device)
    linear = _Linear(device, dtype)
    assert capability
    shapes = matmul_shapes(capability)
    default = shapes[0] if shapes else None
    precisions = [name for name, subject in MATMULS.items() if capability >= OLDEST_CARD[subject]]

    faults = []

    def on_fault(candidate: Candidate, error: Exception) -> None:
        faults.append(f"{candidate[0]} failed at a 14B model's size ({describe(error)})")

    candidates: dict[Candidate, Work] = {(SIXTEEN_BITS, None): linear.in_sixteen_bits}
    candidates |= compile_each([(name, default) for name in precisions], linear.in_eight_bits, on_fault=on_fault)
    wait()
    times = race(candidates)

    too_slow = CONTENDING * min(times.values())
    fastest_first = sorted(times, key=lambda candidate: times[candidate])
    contenders = [name for name, shape in fastest_first if shape and times[name, shape] < too_slow]
    others: list[Candidate] = [(name, shape) for name in contenders for shape in shapes[1:]]
    if built := compile_each(others, linear.in_eight_bits, perf_counter() + TUNING_SECONDS):
        times = race(candidates | built)

    timings = {}
    for name, shape in candidates:
        by_shape = {candidate[1]: time for candidate, time in times.items() if candidate[0] == name}
        best = winner(by_shape, shape)
        if best != shape and not compile_each([(name, best)], linear.confirm):
            best = shape
        timings[name] = Timing(by_shape[best] / CALLS, best)
    return Verdict(fault="; ".join(faults) or None, timings=timings)
