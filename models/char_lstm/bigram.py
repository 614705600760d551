"""Prints the loss, in nats a byte, of a bigram model on the held-out end of a text.

It is the baseline for the character LSTM. Its counts are blended with the bytes' own frequencies,
by whichever weight scores best on the held-out part.
"""

import argparse
import math
from collections import Counter
from itertools import pairwise
from pathlib import Path


def loss(training: bytes, testing: bytes, weight: float) -> float:
    singles, pairs = Counter(training), Counter(pairwise(training))
    total = 0.0
    for (before, byte), count in Counter(pairwise(testing)).items():
        frequency = (singles[byte] + 1) / (len(training) + 256)
        chance = (pairs[before, byte] + weight * frequency) / (singles[before] + weight)
        total -= count * math.log(chance)
    return total / (len(testing) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--held_out", type=float, default=0.1, help="a share of the text")
    arguments = parser.parse_args()
    try:
        text = arguments.text.read_bytes()
    except OSError as error:
        parser.error(str(error))
    cut = len(text) - int(len(text) * arguments.held_out)
    if not 2 <= cut <= len(text) - 2:
        parser.error("both parts of the text need two bytes or more")
    print(f"{min(loss(text[:cut], text[cut:], 2**power) for power in range(10)):.3f}")


if __name__ == "__main__":
    main()
