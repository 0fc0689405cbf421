"""Adapters for outside tools, each imported by name, and the byte count that their logs share."""

from collections.abc import Sequence

import diloco_sparse  # Not its names: they would load numba into an inference engine's workers.

RECORDS = "diloco_sparse.jsonl"
"""The file in a Trainer's `output_dir` to which the callback adds its rounds and evaluations."""


def byte_totals(reports: Sequence["diloco_sparse.RoundReport"]) -> dict[str, int]:
    """The bytes sent plus received, what dense DiLoCo would have moved, and the failed attempts.

    Dense DiLoCo is charged nothing for a failed attempt or for a round without contributors.
    """
    return {
        "bytes": sum(report.bytes_sent + report.bytes_received for report in reports),
        "dense_bytes": sum(r.dense_bytes for r in reports if r.committed and r.contributors),
        "failed_attempts": sum(not report.committed for report in reports),
    }
