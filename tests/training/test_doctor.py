import json
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from diloco_recipes.config import load_config
from diloco_recipes.doctor import Finding, examine
from diloco_recipes.network import serve_lighthouse
from diloco_sparse.keys import write_key
from tests.support.islands import free_port
from tests.training.runs import needs_torchft

pytestmark = needs_torchft


@pytest.fixture
def site() -> Iterator[list[str]]:
    write_key(Path("run.key"))
    with serve_lighthouse("127.0.0.1:0", 2) as url:
        ports = [f"site.port={free_port()}", f"site.store_port={free_port()}"]
        yield ["sites", f"site.lighthouse={url}", "site.island=azure", *ports]


def two_doctors(site: list[str], *theirs: str) -> list[Finding]:
    """What this site finds while another, with the settings `theirs`, examines it in turn."""
    ours = load_config(site)
    ports = [f"site.port={free_port()}", f"site.store_port={free_port()}"]
    other = load_config([*site, "site.island=aws-east", *ports, *theirs])
    with ThreadPoolExecutor() as pool:
        back = pool.submit(list, examine(other, [f"127.0.0.1:{ours.site.port}"], wait=60))
        findings = list(examine(ours, [f"127.0.0.1:{other.site.port}"], wait=60))
    assert len(failures(back.result())) == len(failures(findings))
    return findings


def failures(findings: list[Finding]) -> list[str]:
    assert all(finding.cure for finding in findings if finding.verdict != "ok")
    return [finding.text for finding in findings if finding.verdict == "FAIL"]


def test_two_sound_sites_pass_and_time_their_link(site):
    findings = two_doctors(site)
    assert not failures(findings)
    assert "Mbit/s" in findings[-1].text


def test_sites_that_disagree_are_told_on_what(site):
    write_key(Path("other.key"))
    found = failures(two_doctors(site, "key_file=other.key", "outer.lr=0.5", "site.island=azure"))
    assert found[0] == "a second site is azure" and "outer.lr is 0.5 there, and None here" in found
    assert found[-1].startswith("the key is ")


def test_sites_must_agree_on_the_runs_name_and_on_outliers(site):
    assert failures(two_doctors(site, "name=other", "reject_outliers=false")) == [
        "name is other there, and sites here",
        "reject_outliers is False there, and True here",
    ]


def test_other_data_or_another_seed_is_a_warning(site):
    Path("ours.txt").write_text("One text.")
    Path("theirs.txt").write_text("Another.")
    findings = two_doctors([*site, "data.train=ours.txt"], "data.train=theirs.txt", "seed=1")
    seed, data = (f.text for f in findings if (f.verdict, f.topic) == ("warn", "aws-east"))
    assert data.startswith("the data's checksum is ") and seed == "seed is 1 there, and 0 here"
    assert not failures(findings)


@contextmanager
def answering(reply: bytes) -> Iterator[str]:
    """The address of a server that gives one client this reply."""

    def answer():
        with server.accept()[0] as connection:
            connection.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        server.settimeout(60)
        pool.submit(answer)
        yield f"127.0.0.1:{server.getsockname()[1]}"


def test_a_port_that_a_peer_cannot_be_reached_on_is_named(site):
    ports = {"an ephemeral port": (closed := free_port())}
    card = {"island": "aws-east", "shared": {"torch": "9.9"}, "ports": ports}
    with answering(json.dumps(card).encode() + b"\n") as peer:
        findings = list(examine(load_config(site), [peer], wait=0))
    version, port = failures(findings)
    assert version.startswith("torch is 9.9 there") and f"cannot reach port {closed}" in port
    assert "allow every high TCP port" in findings[-1].cure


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
