"""Writes synthetic WAV files for the sound classifier: FOLDER/{train,test}/CLASS/N.wav.

Every class draws its pitch, loudness and noise from the same ranges, so only the way that the sound
changes over time tells them apart.
"""

import argparse
import array
import math
import random
import wave
from collections.abc import Callable
from pathlib import Path

RATE = 8000
SAMPLES = 4800

# From the share of the file's length, and the turns made by a slow beat: octaves up, and gain.
CLASSES: dict[str, Callable[[float, float], tuple[float, float]]] = {
    "steady": lambda share, beat: (0, 1),
    "rising": lambda share, beat: (2 * share - 1, 1),
    "falling": lambda share, beat: (1 - 2 * share, 1),
    "warbling": lambda share, beat: (0.25 * math.sin(math.tau * beat), 1),
    "beeping": lambda share, beat: (0, beat % 1 < 0.5),
    "plucked": lambda share, beat: (0, math.exp(-4 * (beat % 1))),
}


def write_sound(path: Path, name: str, dice: random.Random) -> None:
    pitch, beats = 400 * 2 ** dice.uniform(0, 1.5), dice.uniform(3, 7)
    loudness, noise = dice.uniform(0.2, 0.6), dice.uniform(0.02, 0.2)
    phase, first_beat = dice.random(), dice.random()
    samples = array.array("h")
    for i in range(SAMPLES):
        octaves, gain = CLASSES[name](i / SAMPLES, first_beat + beats * i / SAMPLES)
        phase += pitch * 2**octaves / RATE
        value = loudness * gain * math.sin(math.tau * phase) + noise * (2 * dice.random() - 1)
        samples.append(int(32767 * value))
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, SAMPLES, "NONE", ""))
        file.writeframes(samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("sounds"))
    root, dice = parser.parse_args().folder, random.Random(1)
    for part, count in ("train", 100), ("test", 40):
        for name in CLASSES:
            folder = root / part / name
            folder.mkdir(parents=True, exist_ok=True)
            for number in range(count):
                write_sound(folder / f"{number}.wav", name, dice)


if __name__ == "__main__":
    main()
