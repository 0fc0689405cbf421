"""The whole path from a trainer, through S3, to processes that generate text."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from tests.support.engines import llama


@pytest.mark.process
@pytest.mark.slow
def test_50_versions_with_a_late_joiner_a_kill_and_a_corrupt_patch(tmp_path):
    tokenizer = transformers.ByT5Tokenizer()
    tokenizer.save_pretrained(tmp_path)
    llama(vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    command = [sys.executable, "benchmarks/serving.py", "--model", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    table = done.stdout
    assert done.returncode == 0, table + done.stderr
    assert "50 versions: 50 distinct in their bits and 50 in their logits" in table
    for row in (
        "A, killed at 23 | 1-2[23]",
        "B, joins at 15 | 15-37, 41-50",
        "A, restarted at 27 | 27-37, 41-50",
    ):
        assert re.search(f"{row} | [0-9]+ | 0 | 0 | 0 |".replace("|", r"\|"), table), table
