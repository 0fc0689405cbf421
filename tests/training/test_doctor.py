"""`doctor` at sites that have a lighthouse, all on loopback."""

import io
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from rich.console import Console

from diloco_recipes.config import load_config
from diloco_recipes.doctor import Doctor
from diloco_recipes.network import serve_lighthouse
from diloco_sparse.keys import write_key
from tests.support.islands import free_port
from tests.training.runs import needs_torchft

pytestmark = needs_torchft


def ports():
    return [f"site.port={free_port()}", f"site.store_port={free_port()}"]


@pytest.fixture
def site():
    write_key(Path("run.key"))
    with serve_lighthouse("127.0.0.1:0", 2) as url:
        yield ["sites", f"site.lighthouse={url}", "site.island=azure", *ports()]


def examine(config, peer, wait=60):
    """What `doctor` prints."""
    console = Console(file=io.StringIO(), width=500, markup=False)
    passed = Doctor(config, console).examine([peer], wait)
    output = console.file.getvalue()
    assert passed == (not findings("FAIL", output))
    return output


def findings(verdict, output):
    return re.findall(rf"^{verdict} +\S+ +(.*)\n +cure: \w", output, re.M)


def two_doctors(site, *theirs):
    """What this site finds while another, with the settings `theirs`, examines it in turn."""
    ours, other = load_config(site), load_config([*site, "site.island=aws-east", *ports(), *theirs])
    with ThreadPoolExecutor() as pool:
        back = pool.submit(examine, other, f"127.0.0.1:{ours.site.port}")
        output = examine(ours, f"127.0.0.1:{other.site.port}")
    assert back.result().count("FAIL") == output.count("FAIL")
    return output


@contextmanager
def answering(reply):
    """The address of a server that gives one client this reply."""

    def answer():
        with server.accept()[0] as link:
            link.settimeout(60)
            link.sendall(reply)
            link.shutdown(socket.SHUT_WR)
            link.makefile("rb").read()

    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        server.settimeout(60)
        answered = pool.submit(answer)
        yield f"127.0.0.1:{server.getsockname()[1]}"
        answered.result()


def test_two_sound_sites_pass_and_time_their_link(site):
    output = two_doctors(site)
    assert "FAIL" not in output and re.search(r"aws-east .* Mbit/s", output)


def test_sites_that_disagree_are_told_on_what(site):
    write_key(Path("other.key"))
    theirs = "key_file=other.key", "site.island=azure", "name=other", "reject_outliers=false"
    *found, key = findings("FAIL", two_doctors(site, *theirs, "outer.lr=0.5"))
    assert key.startswith("the key is ") and found[:3] == [
        "a second site is azure",
        "name is other there, and sites here",
        "reject_outliers is False there, and True here",
    ]
    assert "outer.lr is 0.5 there, and None here" in found


def test_sites_that_hold_the_frozen_model_differently_are_told(site):
    output = two_doctors([*site, "lora.rank=2"], "lora.fp32_base=true")
    assert findings("FAIL", output) == ["lora.fp32_base is True there, and False here"]


def test_other_data_or_another_seed_is_a_warning(site):
    Path("ours.txt").write_text("One text.")
    Path("theirs.txt").write_text("Another.")
    output = two_doctors([*site, "data.train=ours.txt"], "data.train=theirs.txt", "seed=1")
    *_, seed, data = findings("warn", output)
    assert data.startswith("the data's checksum is ") and seed == "seed is 1 there, and 0 here"
    assert "FAIL" not in output


def test_another_version_a_broken_transfer_and_closed_ports_are_named(site):
    card = {"island": "aws-east", "shared": {"torch": "9.9"}, "ports": [free_port(), free_port()]}
    with answering(json.dumps(card).encode() + b"\n") as peer:
        output = examine(load_config(site), peer, wait=0)
    assert len(findings("FAIL", output)) == 4 and "torch is 9.9 there" in output
    assert all(cure in output for cure in ("MTU", "open site.store_port", "open all high ports"))


def test_each_failure_at_one_site_comes_with_its_cure(cli, site):
    def failure(*arguments: str) -> str:
        return cli("doctor", *site, *arguments, expect=1).output

    assert "no link to another site was tested" in cli("doctor", *site).output
    assert "diloco-sparse lighthouse 127" in failure(f"site.lighthouse=127.0.0.1:{free_port()}")
    assert "diloco-sparse keygen" in failure("key_file=missing.key")
    assert "data.train=nope.txt: no such file" in failure("data.train=nope.txt")
    assert "run doctor there" in failure(f"--peer=127.0.0.1:{free_port()}", "--wait=0")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "or change site.port" in failure(f"site.port={taken.getsockname()[1]}")
    with answering(b"HTTP/1.0 200 OK\r\n\r\na web server") as address:
        assert "is not a lighthouse" in failure(f"site.lighthouse={address}")
    Path("run.key").chmod(0o644)
    assert "chmod 600 run.key" in cli("doctor", *site).output
    assert "is not a majority" in cli("doctor", *site, "site.min_islands=1").output
