"""The training loop: AdamW for a fixed wall-clock time, with the whole step in a CUDA graph."""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

RATE_WARM_UP_STEPS = 100
STEPS_BEFORE_CAPTURE = 3
LOG_SECONDS = 10


def mixed_precision(device: torch.device) -> torch.autocast:
    # A graph must record every weight cast, so none may come from the cache.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


def fit(model: nn.Module, batch_loss: Callable[[], Tensor], *, rate: float, seconds: float, eager: bool) -> None:
    """Minimise `batch_loss`, which draws its own batch on the device, for `seconds` including the capture."""
    began = time.monotonic()
    parameters = list(model.train().parameters())
    device = parameters[0].device
    on_gpu = device.type == "cuda"
    current_rate = torch.tensor(rate / RATE_WARM_UP_STEPS, device=device)
    optimiser = torch.optim.AdamW(parameters, current_rate, betas=(0.9, 0.95), fused=True, capturable=on_gpu)
    loss_sum = torch.zeros((), device=device)

    def step() -> None:
        loss = batch_loss()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        loss_sum.add_(loss.detach())

    run_step = _record(step) if on_gpu and not eager else step
    set_up = time.monotonic() - began
    seconds = max(seconds - set_up, 0.75 * seconds)  # a slow start may overrun the limit, but not starve the training
    print(f"{type(model).__name__}: set up in {set_up:.0f} s, training for {seconds:.0f} s", flush=True)

    steps_between_syncs = 10 if on_gpu else 1
    steps, elapsed, next_log, began = 0, 0.0, 0.0, time.monotonic()
    while elapsed < seconds:
        loss_sum.zero_()
        for _ in range(steps_between_syncs):
            steps += 1
            current_rate.fill_(rate * min(1, steps / RATE_WARM_UP_STEPS) * min(1, 2 * (1 - elapsed / seconds)))
            run_step()
        mean_loss = loss_sum.item() / steps_between_syncs  # waits for the device, so that `elapsed` includes its work
        elapsed = time.monotonic() - began
        if not math.isfinite(mean_loss):
            raise FloatingPointError(f"the loss of {type(model).__name__} is {mean_loss} at step {steps}")
        if elapsed >= min(next_log, seconds):
            print(f"  {elapsed:4.0f} s  step {steps:5}  loss {mean_loss:.5f}", flush=True)
            next_log += LOG_SECONDS
    model.eval()


def _record(step: Callable[[], None]) -> Callable[[], None]:
    # Optimiser state, library workspaces and cuDNN's autotuning results must all exist before the capture.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(STEPS_BEFORE_CAPTURE):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay
