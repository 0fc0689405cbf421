"""Held-out loss and bytes, beside pooled training. From the repository's root:

    python -m benchmarks.loss MODELS --gsm8k train.jsonl --plays shakespeare.txt --jobs 2
    python -m benchmarks.loss MODELS --regime 'pythia-14m*' --arm pooled default --device cuda
    python -m benchmarks.loss MODELS --report

It makes the runs in plan.py. MODELS is a folder for the models and their tokenized texts. Once it
is filled, neither the texts nor a network are needed.

Each finished run adds a line to results.jsonl, and a run that is there is not made again. So the
command can be stopped at any time. To measure everything again, pass `--results` a new file.
"""
