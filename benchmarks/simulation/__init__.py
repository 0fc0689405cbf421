"""Dense DiLoCo on a small GPT in one process, for questions that need no transport."""
