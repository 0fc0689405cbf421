"""An island's weight in the mean of a round."""

from diloco_sparse.training.island.train_state import TrainProgress
from diloco_sparse.training.records.site_data import SiteData
from diloco_sparse.training.records.stored_run import WEIGHTS
from diloco_sparse.training.runtime.job import Job


class Weight:
    """A function that gives the island's weight, under any setting but `weight=equal`."""

    def __init__(self, job: Job, site_data: SiteData, progress: TrainProgress) -> None:
        self._job, self._site_data, self._progress = job, site_data, progress
        self.steps = 0
        """The steps that this process has taken since the last round."""

    def __call__(self) -> float:
        """By default a corpus counts by its size, which the islands that have it divide."""
        job, config = self._job, self._job.config
        if config.weight == "tokens":
            return self._progress.tokens
        sharers = len(self._site_data.share.sharers)
        size = (job.corpus.count or 1) * (1 if config.rl.reward else config.data.seq_len)
        # A slow island counts for less only if others make up for it with the same data.
        if config.balance_steps and sharers > 1:
            return size / sharers * max(self.steps, 1) / (job.period - config.fragment_sync_delay)
        return size / sharers


def weight_to_agree_on(job: Job) -> dict[str, str]:
    """What sites must have in common for the default weights to be in proportion."""
    if job.config.weight is not None or not job.config.between_sites:
        return {}
    if job.corpus.count is not None:
        return {WEIGHTS: "by the size of the data"}
    stream = job.corpus.checksums().train
    cure = "unless all sites read this stream, turn data.streaming off or give all weight=equal"
    return {WEIGHTS: f"by the size of the stream {stream}, which is unknown ({cure})"}
