"""How the bytes of rounds are added up, in every log, chart and summary."""

from collections.abc import Sequence

from diloco_sparse import RoundReport


def byte_totals(reports: Sequence[RoundReport]) -> dict[str, int]:
    """The bytes sent plus received, what dense DiLoCo would have moved, and the failed attempts.

    Dense DiLoCo is charged nothing for a failed attempt or for a round without contributors.
    """
    return {
        "bytes": sum(report.bytes_sent + report.bytes_received for report in reports),
        "dense_bytes": sum(r.dense_bytes for r in reports if r.committed and r.contributors),
        "failed_attempts": sum(not report.committed for report in reports),
    }
