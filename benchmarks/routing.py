"""What `pay_attention` costs on top of the backend that it calls: python -m benchmarks.routing [MODE]"""

import json
import sys
from collections.abc import Callable
from statistics import median
from time import perf_counter

import torch

from shared.attention.api import pay_attention
from shared.attention.backend import Options
from shared.attention.registry import load_backend

ROUNDS, CALLS = 101, 50


def microseconds(call: Callable[[], object]) -> float:
    """The host's mean time for one call. There are too few calls to fill the GPU's launch queue and block."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    start = perf_counter()
    for _ in range(CALLS):
        call()
    return (perf_counter() - start) / CALLS * 1e6


def main(mode: str = "sdpa") -> None:
    on_card = torch.cuda.is_available()
    q, k, v = torch.randn(3, 1, 64, 1, 64).to("cuda", torch.bfloat16) if on_card else torch.randn(3, 1, 4, 1, 64)
    backend, options = load_backend(mode, q.device), Options(64**-0.5)
    calls: list[Callable[[], object]] = [
        lambda: backend.prepare(k, v, options)(q, 0),
        lambda: pay_attention(q, k, v, mode=mode),
    ]
    rounds = [[microseconds(call) for call in calls] for _ in range(ROUNDS)]
    times = {
        "bare_us": median(bare for bare, _ in rounds),
        "routed_us": median(routed for _, routed in rounds),
        "routing_us": median(routed - bare for bare, routed in rounds),
    }
    device = torch.cuda.get_device_name() if on_card else "CPU"
    print(json.dumps({"device": device, "backend": backend.name} | {key: round(us, 1) for key, us in times.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
