"""SparseDiLoCo on a plain process group: each rank is an island, and none may fail.

torchrun --nproc-per-node 2 with_torchrun.py
"""

import minimal  # noqa: F401  It is that program, so read and copy minimal.py.
