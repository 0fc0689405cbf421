"""Islands on a plain process group. Run: torchrun --nproc-per-node 2 with_torchrun.py"""

import minimal  # noqa: F401  This runs minimal.py, which is the program to read and to copy.
