"""The README's chart, from the other benchmarks' lines: python -m benchmarks.chart < LINES > docs/images/speed.svg"""

import json
import sys
from typing import Any

# For each bar: its label, then the `what` of our JSON line and of the baseline's.
BARS = [
    ("14B pass, fast (the default)", "14b pass, fast", "14b pass, diffusers"),
    ("The same (the fastest compiled stack)", "14b pass, fast", "14b pass, fastest peer"),
    ("Whole 1.3B job, fast", "job, fast", "job, diffusers"),
    ("Whole 1.3B job, exact", "job, exact", "job, diffusers"),
    ("14B step in 4 GiB (diffusers with mmgp)", "vram4", "diffusers-under-mmgp"),
    ("VAE decode", "decode, ours", "decode, diffusers"),
    ("Attention (SageAttention 2.2)", "int8, 32760 tokens", "sageattention, 32760 tokens"),
]
WIDTH, LEFT, LONGEST, TOP, ROW = 760, 300, 400, 62, 30


def time_of(line: dict[str, Any]) -> float:
    taken = line.get("step_seconds") or line.get("ms") or line["seconds"]
    return float(taken[-1] if isinstance(taken, list) else taken)


def chart(lines: dict[str, dict[str, Any]]) -> str:
    ratios = {label: time_of(lines[peer]) / time_of(lines[ours]) for label, ours, peer in BARS}
    unit, bottom = LONGEST / max(ratios.values()), TOP + ROW * len(ratios)
    parts = [
        f'<rect width="{WIDTH}" height="{bottom + 28}" rx="8" fill="#fff"/>',
        '<text x="16" y="26" font-size="16" font-weight="bold">Times as fast as diffusers, or the peer named</text>',
        '<text x="16" y="46" fill="#555">One H100, 832x480, 81 frames, real shapes with random weights</text>',
    ]
    for row, (label, ratio) in enumerate(ratios.items()):
        y, length = TOP + ROW * row, ratio * unit
        parts += [
            f'<text x="{LEFT - 10}" y="{y + 16}" text-anchor="end">{label}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length:.0f}" height="22" fill="#e8792b"/>',
            f'<text x="{LEFT + length + 6:.0f}" y="{y + 16}" font-weight="bold">{ratio:.1f}x</text>',
        ]
    parts += [
        f'<path d="M{LEFT + unit:.0f} {TOP - 4}V{bottom}" stroke="#222" stroke-dasharray="3 3"/>',
        f'<text x="{LEFT + unit:.0f}" y="{bottom + 16}" text-anchor="middle" fill="#555">the peer</text>',
    ]
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 28}"'
    return "\n".join([f'<svg {frame} font-family="sans-serif" font-size="13" fill="#222">', *parts, "</svg>"])


if __name__ == "__main__":
    print(chart({line["what"]: line for line in map(json.loads, sys.stdin)}))
