"""`compare` with several seeds, `report` and `estimate`."""

import re
from pathlib import Path

import pytest
from markupsafe import escape

from tests.training.outputs import arms

pytestmark = pytest.mark.process


@pytest.mark.slow
def test_seeds_are_compared_and_reported_again(cli, tiny):
    name = "<img src=x onerror=alert(1)> $a_$ [b]"
    folder, settings = Path("runs", name), [*tiny, "rounds=1", "islands=1", f"name={name}"]
    settings += ["inner.lr=3e-3", "data.held_out_sequences=8"]
    output = cli("compare", *settings, "seeds=[3,4]", "compressors=[topk]").output
    trained = [(arm["compressor"], arm["seed"]) for arm in arms(folder)]
    assert trained == [(c, seed) for seed in (3, 4) for c in ("pooled", "dense", "topk")]
    assert len({str(arm["digests"]) for arm in arms(folder)[1::3]}) == 2
    verdicts = re.findall(r"verdict  (\w+) .* over 2 seeds.*tell them apart", output)
    assert verdicts == ["topk"] and not list(folder.rglob("state.pt"))

    cli("report", str(folder), "-o", "again.html")
    assert Path("again.html").read_text() == (folder / "report.html").read_text()

    # Without its summaries it is as a run that is still training, and whose last arm is to come.
    ends = [arm["curve"][-1]["held_out_loss"] for arm in arms(folder)]
    for path in [*folder.rglob("summary.json"), *folder.glob("topk-seed-4/**/metrics.jsonl")]:
        path.unlink()
    cli("run", *settings, "name=other", "seed=3", "compressor=pulse")
    output = cli("report", str(folder), "runs/other", "-o", "pages/both.html").output
    assert f"{name} has not finished" in output and "verdict  other: pulse " in output
    page = Path("pages/both.html").read_text()
    assert f"{ends[2]:.4f}" in page and f"{escape(name)}: topk" in page and name not in page
    assert re.findall(r'src="(\w+):', page) == ["data"]
    assert "holds no run" in cli("report", "pages", expect=2).stderr


def test_estimate_gives_the_bytes_of_a_run_and_what_follows_from_them(cli, tiny):
    settings = [*tiny, "rounds=12", "site.bucket=nowhere", "islands=5"]
    output = cli("estimate", *settings, "--rounds=4", "--price=1e6", "--step-seconds=0.019").output
    assert not list(Path().iterdir())

    def row(label):
        line = next(line for line in output.splitlines() if label in line)
        found = re.findall(r"([\d.,]+)( kB| MB| Mbit|\s|$)", line.rpartition(label)[2])
        return [float(n.replace(",", "")) * {" kB": 1e3, " MB": 1e6}.get(u, 1) for n, u in found]

    cli("run", *tiny, "rounds=12")
    (real,) = arms()
    dense, sparse = row("bytes a round, for each site")
    assert dense == pytest.approx(5 * real["dense_bytes"] / 24, rel=0.05)
    assert 1 / 1.5 < sparse / (5 * real["bytes_moved"] / 24) < 1.5
    assert row("of the time")[0] == pytest.approx(8e-6 * dense / 0.004, rel=0.05)
    assert row("a GB")[0] == pytest.approx(4 * 12 * dense / 1e3, rel=0.05)
