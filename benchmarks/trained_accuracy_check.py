"""The accuracy check's errors on trained models, for correct and faulty paths.

    python -m benchmarks.trained_accuracy_check

Its limit is set from these figures. Each is the relative L2 error in what the first four blocks add to the output. The
demo is measured by the check's own function, and the two other models in the same way. It runs on a CPU.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.timing import relative_error, report
from benchmarks.trained import CARDS, linear_on
from benchmarks.trained_models import Trained, language_model, sample_photo, vision_model
from models.wan.fidelity import BLOCKS, difference
from models.wan.loading import LoadedTransformer
from models.wan.text import TextEncoder
from reelwright.catalogue.model import find_model
from reelwright.render.accuracy_check import LIMIT
from reelwright.render.disk_caches import block_cache
from shared.attention.api import pay_attention
from shared.attention.router import Attention
from shared.execution import Execution
from shared.kernels.int8_attention import twin
from shared.kernels.int8_attention.scheme import variant_for
from shared.kernels.plain import Kernels, LowRank, Rows
from shared.weights.precision import DTYPES, Precision

CPU = torch.device("cpu")
OUTLIERS = 4  # channels
PROMPT = "a red circle moving left"


@dataclass(frozen=True)
class Case:
    name: str
    linears: str  # one of benchmarks.trained.LINEAR_PATHS
    card: str = "RTX"  # the key of CARDS whose attention kernel is emulated
    outliers: float = 1  # multiplies a few input channels of each linear, and divides their weights
    fault: str | None = None


LOST_INPUTS, WRONG_SCALES, SWAPPED_VALUES = "lost inputs", "wrong scales", "swapped values"
CASES = (
    Case("rotated int8", "rotated int8"),
    Case("fp8", "fp8"),
    Case("fp8, Hopper", "fp8", "Hopper"),
    Case("plain int8", "plain int8"),
    Case("rotated int8, outliers x30", "rotated int8", outliers=30),
    Case("plain int8, outliers x30", "plain int8", outliers=30),
    Case("plain int8, outliers x100", "plain int8", outliers=100),
    Case("a matmul that loses an eighth of its inputs", "rotated int8", fault=LOST_INPUTS),
    Case("a matmul that takes the next token's scale", "rotated int8", fault=WRONG_SCALES),
    Case("attention that has its values in the wrong order", "rotated int8", fault=SWAPPED_VALUES),
)


def with_fault(x: Rows, fault: str | None) -> Rows:
    assert x.scale is not None
    if fault == LOST_INPUTS:
        lost = x.data.shape[1] // 8
        return x._replace(data=F.pad(x.data[:, :-lost], (0, lost)))
    return x._replace(scale=x.scale.roll(-1, 0)) if fault == WRONG_SCALES else x


class FaultyKernels(Kernels):
    def __init__(self, fault: str | None) -> None:
        self._fault = fault

    def scaled_matmul(
        self, x: Rows, weight: Rows, bias: Tensor | None, out: Tensor, lora: LowRank | None = None
    ) -> Tensor:
        return super().scaled_matmul(with_fault(x, self._fault), weight, bias, out, lora)


def attend_on(case: Case, q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> Tensor:
    if case.fault == SWAPPED_VALUES:
        v = v.roll(8, 1)
    variant = variant_for(CARDS[case.card])
    mask = torch.ones(1, 1, q.shape[1], k.shape[1], dtype=torch.bool).tril() if causal else None
    return twin.attend(q, twin.prepare(k, v, variant), scale, mask)[0]


@dataclass(kw_only=True)
class CaseAttention(Attention):
    case: Case

    def prepare(self, k: Tensor, v: Tensor) -> Callable[[Tensor, int], Tensor]:
        return lambda q, offset: attend_on(self.case, q, k, v, k.shape[3] ** -0.5, causal=False)


def measure_demo() -> None:
    """Reports the demo model's error on each path. Unrotated int8 is left out: our conversion always rotates."""
    model = find_model("demo")
    files = model.locations
    text, _ = TextEncoder(files["text_encoder"], files["tokenizer"], CPU, torch.float32).encode(PROMPT, lambda *_: None)

    def opened(linears: str) -> LoadedTransformer:
        precision = Precision(DTYPES[linears], torch.bfloat16)
        return LoadedTransformer(files["transformer"], model.spec.config, precision, CPU, block_cache())

    for case in CASES:
        if case.outliers == 1 and case.linears != "plain int8":
            run = Execution(FaultyKernels(case.fault), CaseAttention(case=case))
            error = difference(opened(case.linears.removeprefix("rotated ")), run, opened("bf16"), text)
            report(case.name, model="demo", error=error, passes=error <= LIMIT)


def measure(trained: Trained) -> None:
    def exactly(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> Tensor:
        out: Tensor = pay_attention(q, k, v, scale=scale, causal=causal)
        return out

    def replace_output(case: Case, linear: nn.Linear, inputs: tuple[Tensor], exact: Tensor) -> Tensor:
        gain = torch.ones(linear.in_features)
        gain[:: linear.in_features // OUTLIERS] = case.outliers
        out = linear_on(case.linears, inputs[0][0] * gain, linear.weight / gain, FaultyKernels(case.fault))
        return (out if linear.bias is None else out + linear.bias)[None]

    first_blocks = list(trained.blocks[:BLOCKS])
    del trained.blocks[:]
    without_blocks = trained.run(exactly)
    trained.blocks.extend(first_blocks)
    added = trained.run(exactly) - without_blocks
    for case in CASES:
        hooks = [linear.register_forward_hook(partial(replace_output, case)) for linear in trained.linears()]
        error = relative_error(trained.run(partial(attend_on, case)) - without_blocks, added)
        report(case.name, model=trained.name, error=error, passes=error <= LIMIT)
        for hook in hooks:
            hook.remove()


@torch.no_grad()
def main() -> None:
    measure_demo()
    measure(vision_model(sample_photo()))
    measure(language_model())


if __name__ == "__main__":
    main()
