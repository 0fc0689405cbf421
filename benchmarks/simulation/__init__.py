"""DiLoCo pre-training in one process, for trying compression rules. From the repository's root:

    python -m benchmarks.simulation TEXT
    python -m benchmarks.simulation TEXT --regime 20x80 --arm fixed adaptive,shrink=0

A run trains a GPT of 0.1M weights on the characters of TEXT, in about half a minute on one core.
Its figures are added to results.csv, and a run that is there already is not made again.

Bytes are the order-0 entropy of the levels. There are no row and column scales, relays or headers,
so confirm on the product whatever looks good here. The product's rule under Muon is the arm
`adaptive,displacements=2.25`.
"""
