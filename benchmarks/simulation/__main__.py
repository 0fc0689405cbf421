import argparse
import csv
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import simulation
from benchmarks.simulation.rules import RULES
from benchmarks.simulation.train import Regime, train

RESULTS = Path(__file__).with_name("results.csv")
REGIMES = {
    "20x80": Regime(rounds=20, steps=80, momentum=0.9, lr=5e-3, batch=12),
    "60x25": Regime(rounds=60, steps=25, momentum=0.6, lr=8e-3, batch=12),
    "300x8": Regime(rounds=300, steps=8, momentum=0.6, lr=6e-3, batch=8),
    "300x25": Regime(rounds=300, steps=25, momentum=0.6, lr=5e-3, batch=8),
    "40x20-8-islands": Regime(rounds=40, steps=20, momentum=0.6, lr=8e-3, batch=4, islands=8),
    "40x25-muon": Regime(rounds=40, steps=25, momentum=0.6, lr=8e-3, batch=12, muon=True),
}


def parse_arm(arm):
    """A rule by its name, with changes to its fields after it, as in `adaptive,shrink=0`."""
    name, *changes = arm.split(",")
    fields = {key: float(value) for key, value in (change.split("=") for change in changes)}
    return None if name == "dense" else replace(RULES[name], **fields)


def result(text, regime, arm, seed):
    """A run's loss and saving, from the file of results if it is there."""
    key = [text.name, regime, arm, str(seed)]
    with RESULTS.open(newline="") as file:
        for *found, loss, saving in csv.reader(file):
            if found == key:
                return float(loss), float(saving)
    loss, saving = train(text.read_bytes(), REGIMES[regime], parse_arm(arm), seed)
    with RESULTS.open("a", newline="") as file:
        csv.writer(file, lineterminator="\n").writerow([*key, f"{loss:.4f}", f"{saving:.1f}"])
    return loss, saving


def main():
    parser = argparse.ArgumentParser(
        description=simulation.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path)
    parser.add_argument("--regime", nargs="+", choices=REGIMES, default=list(REGIMES))
    parser.add_argument("--arm", nargs="+", default=list(RULES), help=parse_arm.__doc__)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)

    print("| Regime | Arm | Loss | Against dense | Fewer bytes |\n|---|---|---|---|---|")
    for regime in args.regime:
        dense, _ = result(args.text, regime, "dense", args.seed)
        for arm in args.arm:
            loss, saving = result(args.text, regime, arm, args.seed)
            cells = regime, f"`{arm}`", f"{loss:.4f}", f"{loss / dense - 1:+.1%}", f"{saving:.0f}x"
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
