"""Loss against bytes, for every rule in every regime. From the repository's root:

    python -m benchmarks.evidence OUTPUT --gsm8k FOLDER --shakespeare FILE
    python -m benchmarks.evidence OUTPUT --regime 'islands-*' --arm dense visible --seed 0
    python -m benchmarks.evidence OUTPUT --report

It calls `diloco-sparse run` once for each run in plan.py, and then writes OUTPUT/table.md and the
plot. Stop it at any time: the same command goes on. The data is copied to OUTPUT, and need be
given only once. A run's folder is named by its settings, defaults and data included, so changing
any of them makes a new run. Changing the code does not: delete the folders that it outdates.
"""
