"""Times a few layers on 1, 2, 4, ... cores, beside dense XLA on the same cores."""

import os

from benchmarks.layers import report
from benchmarks.layers.racing import Engines
from benchmarks.layers.work import Work
from benchmarks.shapes import ConvShape

LAYERS = {
    "dense 1x1, 512 to 512 at 28": Work("scaling", ConvShape(28, 512, 512)),
    "dense 3x3, 128 to 128 at 28, batch 8": Work("scaling", ConvShape(28, 128, 128, 3), 8),
    "sparse 90% 3x3, the same": Work("scaling", ConvShape(28, 128, 128, 3), 8, "sparse", 0.9),
    "int4 4096 x 4096, 1 row": Work("scaling", ConvShape(1, 4096, 4096), 1, "quant"),
    "int4 4096 x 4096, 256 rows": Work("scaling", ConvShape(1, 4096, 4096), 256, "quant"),
}


def measure():
    cores, seconds = sorted(os.sched_getaffinity(0)), {name: {} for name in LAYERS}
    for count in (2**power for power in range(len(cores).bit_length())):
        # The engines' processes inherit this, and size their pools by it.
        os.sched_setaffinity(0, cores[:count])
        with Engines() as engines:
            for name, work in LAYERS.items():
                seconds[name][str(count)] = engines.race(work, ("mnnjax", "xla"), turns=5)["seconds"]
    return seconds


def table(seconds):
    counts = list(next(iter(seconds.values())))
    rows = [
        [
            name,
            f"{times['1']['mnnjax'] * 1e3:.3g}",
            *(f"{times['1']['mnnjax'] / times[count]['mnnjax']:.1f}" for count in counts[1:]),
            f"{times[counts[-1]]['xla'] / times[counts[-1]]['mnnjax']:.1f}",
        ]
        for name, times in seconds.items()
    ]
    titles = [
        "layer",
        "ms on 1 core",
        *(f"speed-up on {count}" for count in counts[1:]),
        f"against dense XLA on {counts[-1]}",
    ]
    return report.markdown_table(titles, rows)


if __name__ == "__main__":
    print(table(measure()))
