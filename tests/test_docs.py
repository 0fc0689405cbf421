"""The manual's programs run, its links lead somewhere, and its generated pages are current."""

import os
import re
import shlex
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch
from markdown_it import MarkdownIt

import diloco_sparse
from diloco_recipes.schema import describe_keys
from docs import generate
from tests.support.islands import Site, in_group, same_bits

ROOT = Path(__file__).resolve().parents[1]
QUICKSTART = ROOT / "docs" / "quickstart.md"
PAGES = [ROOT / f"{name}.md" for name in ("README", "CHANGELOG", "CONTRIBUTING")]
PAGES += sorted(ROOT.glob("docs/**/*.md"))
RESULT = r"island (\d): held-out loss (\d\.\d{6}), (\d+) times fewer bytes than dense"


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def code_blocks(page, language):
    return [token.content for token in tokens(page) if token.info == language]


def links(page):
    """Each link or image within the repository, as its file and its anchor."""
    inline = [child for token in tokens(page) for child in token.children or []]
    urls = [urlsplit(url) for t in inline if (url := t.attrGet("href") or t.attrGet("src"))]
    return [
        ((page.parent / url.path).resolve() if url.path else page, url.fragment)
        for url in urls
        if not url.scheme
    ]


def anchors(page):
    """The anchors that GitHub gives a page's headings. It numbers those that repeat."""
    parsed = tokens(page)
    titles = [parsed[i + 1].content for i, t in enumerate(parsed) if t.type == "heading_open"]
    slugs = Counter(re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles)
    return {f"{slug}-{i}" if i else slug for slug, count in slugs.items() for i in range(count)}


def broken_links(page):
    return [
        (target.name, anchor)
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_and_anchor_exists(page):
    assert broken_links(page) == []


def test_a_missing_file_or_anchor_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`, c\n\n[good](#a-b-c) [bad](page.md#d) ![gone](e.png) `[code](f.md)`")
    assert broken_links(page) == [("page.md", "d"), ("e.png", "")]


def test_the_readme_links_every_page():
    readme, *others = PAGES
    assert set(others) <= {target for target, _ in links(readme)}


def test_the_generated_pages_are_current():
    for page, text in generate.pages().items():
        assert page.read_text(encoding="utf-8") == text, "run `make docs`"


def test_the_reference_names_all_that_is_public():
    reference = (generate.REFERENCE / "api.md").read_text(encoding="utf-8")
    members = [name for name in dir(diloco_sparse.SparseDiLoCo) if not name.startswith("_")]
    assert {*diloco_sparse.__all__, *members} <= set(re.findall(r"`(\w+)[`(]", reference))


def test_the_examples_set_only_keys_that_exist():
    scripts = [block.replace("\\\n", " ") for page in PAGES for block in code_blocks(page, "sh")]
    commands = re.findall(r"diloco[-_]sparse .*", "\n".join(scripts))
    keys = set(re.findall(r"[ ']([a-z_.]+)=", " ".join(commands)))
    assert "data.train" in keys and keys <= {key for key, *_ in describe_keys()}


def test_the_quickstart_shows_the_shipped_program():
    program = (ROOT / "recipes" / "minimal.py").read_text(encoding="utf-8")
    assert code_blocks(QUICKSTART, "python")[0] == program


def test_the_checkpoint_guide_resumes_with_an_unbroken_runs_bits(tmp_path):
    code = code_blocks(ROOT / "docs" / "guides" / "loop.md", "python")[1]

    def train_until(step):
        def island(group, rank):
            site = Site(group, rank)
            guide = {"torch": torch, "folder": tmp_path, **vars(site)}
            exec(code, guide)
            site.steps = guide["resume"]()
            guide["save"](site.train(step - site.steps).steps)
            return site.weights()

        return in_group(2, island)[0]

    train_until(4)
    unbroken, _ = in_group(2, lambda group, rank: Site(group, rank).train(10).weights())
    assert same_bits(train_until(10), unbroken)


@pytest.mark.process
def test_the_quickstart_trains_two_islands(tmp_path):
    command = next(block for block in code_blocks(QUICKSTART, "sh") if block.startswith("torchrun"))
    _, *options, script = shlex.split(command)
    (tmp_path / script).write_text(code_blocks(QUICKSTART, "python")[0], encoding="utf-8")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    # torchrun reads these as its own options, which keeps it on a free loopback port.
    settings = {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(port)}

    with subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *options, script],
        cwd=tmp_path,
        env=os.environ | settings | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as torchrun:
        try:
            output, _ = torchrun.communicate()
        finally:
            torchrun.terminate()  # Unlike a kill, this lets it end the islands too.

    assert torchrun.returncode == 0, output
    islands, losses, savings = zip(*sorted(re.findall(RESULT, output)), strict=True)
    assert islands == ("0", "1")
    assert losses[0] == losses[1]
    assert float(losses[0]) < 3  # An untrained model's is 5.5.
    assert min(map(int, savings)) > 50
    (shown,) = code_blocks(QUICKSTART, "text")
    assert len(re.findall(RESULT, shown)) == 2
