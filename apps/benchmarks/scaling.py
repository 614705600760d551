"""Projects a step's time on many GPUs from its trace on one. This is a model, not a measurement.

The trace, from `cortado train -trace`, gives the step's parts, and each bucket's size and the time
at which it is ready. The links are assumed: see the flags.
"""

import argparse
import json
import math
from pathlib import Path


def all_reduce_seconds(size: float, gpus: int, links: argparse.Namespace) -> float:
    """Rings within each machine, then between machines, where every GPU carries its own share.

    A ring of n sends 2 (n - 1) / n of the bytes. Latency is that of a tree, up and down.
    """
    local = min(gpus, links.gpus_per_machine)
    machines = math.ceil(gpus / local)
    within = 2 * (local - 1) / local * size / (links.nvlink * 1e9)
    between = 2 * (machines - 1) / machines * size / local / (links.network * 1e9)
    latency = links.latency + 2 * math.log2(machines) * links.hop_latency
    return float(within + between + latency * 1e-6)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("trace", type=Path)
    parser.add_argument("--gpus", type=int, nargs="+", default=[8, 64, 512], help="GPUs in all")
    parser.add_argument("--gpus-per-machine", type=int, default=8, help="joined by NVLink")
    parser.add_argument("--nvlink", type=float, default=200, help="GB/s that a GPU achieves")
    parser.add_argument("--network", type=float, default=25, help="GB/s for each GPU")
    parser.add_argument("--latency", type=float, default=30, help="us for any all-reduce")
    parser.add_argument("--hop-latency", type=float, default=10, help="us between two machines")
    arguments = parser.parse_args()

    passes, *buckets, update = json.loads(arguments.trace.read_text())["traceEvents"]
    backward_ends, updating = passes["dur"] * 1e-6, update["dur"] * 1e-6
    alone = backward_ends + updating
    print(f"Measured: passes {backward_ends * 1e3:.2f} ms, update {updating * 1e3:.2f} ms\n")
    print("| Bucket | MB | Ready at, ms |\n|---|--:|--:|")
    for bucket in buckets:
        size = bucket["args"]["bytes"]
        print(f"| {bucket['name']} | {size / 1e6:.2f} | {bucket['ts'] / 1e3:.2f} |")

    print("\n| GPUs | All-reduce, ms | Step, ms | Efficiency | With no overlap |")
    print("|--:|--:|--:|--:|--:|")
    for gpus in arguments.gpus:
        link_free = busy = 0.0
        for bucket in buckets:
            seconds = all_reduce_seconds(bucket["args"]["bytes"], gpus, arguments)
            link_free = max(link_free, bucket["ts"] * 1e-6) + seconds
            busy += seconds
        step = max(backward_ends, link_free) + updating
        shares = f"{alone / step:.1%} | {alone / (alone + busy):.1%}"
        print(f"| {gpus} | {busy * 1e3:.2f} | {step * 1e3:.2f} | {shares} |")


if __name__ == "__main__":
    main()
