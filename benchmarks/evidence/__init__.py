"""Loss against bytes, for every rule in every regime. From the repository's root:

    python -m benchmarks.evidence OUTPUT --gsm8k FOLDER --shakespeare FILE
    python -m benchmarks.evidence OUTPUT --regime 'pretrain-*' --arm dense visible --seed 0
    python -m benchmarks.evidence OUTPUT --report

It calls `diloco-sparse run` once for each run in plan.py, and then writes OUTPUT/table.md and the
picture. The data is copied to OUTPUT, and need be given only once.

Each finished run adds a line to results.jsonl, and a run that is there is not made again. So the
command can be stopped at any time. A run is known by its settings, defaults and data included, but
not by the code: to measure everything again, pass `--results` a new file.
"""
