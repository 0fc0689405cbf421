"""The commands that need no extra: `follow`, `patch`, `keygen` and `status`."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from diloco_sparse import (
    Follower,
    FormatError,
    Publication,
    StoreError,
)
from diloco_sparse.errors import InputError
from diloco_sparse.integrations.servers import Server, ServerError, Sglang, Vllm
from diloco_sparse.keys import NO_KEY, read_key_file, write_key
from diloco_sparse.patches import files
from diloco_sparse.patches.container import followers_key
from diloco_sparse.status import show_status

app = typer.Typer()
patch = typer.Typer(help="Bit-exact patches between checkpoints.", no_args_is_help=True)
app.add_typer(patch, name="patch")

Weights = Annotated[Path, typer.Argument(help="A safetensors file or a Hugging Face folder.")]
PatchFile = Annotated[Path, typer.Argument(metavar="PATCH")]
Output = Annotated[Path, typer.Option("--output", "-o", help="It must not exist yet.")]
Key = Annotated[Path | None, typer.Option(metavar="FILE", help="By default, the environment's.")]


def plain_console(*, stderr: bool = False) -> Console:
    """A console that prints paths and names as they are, whatever brackets or colons they hold."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


@app.command()
def status(
    url: Annotated[str, typer.Argument(help="The run's site.bucket.")], key: Key = None
) -> None:
    """Show a run's round, its sites and the time left, from its bucket."""
    show_status(url, read_key_file(key), plain_console())


@app.command()
def keygen(
    file: Annotated[Path, typer.Argument(help="Where to write the key.")],
    for_followers_of: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Derive the followers' key from this one.")
    ] = None,
) -> None:
    """Make the key that encrypts and authenticates a run's traffic."""
    islands_key = for_followers_of and read_key_file(for_followers_of)
    fingerprint = write_key(file, followers_key(islands_key) if islands_key else None)
    where = "follower" if for_followers_of else "site"
    plain_console().print(f"wrote {file}, fingerprint {fingerprint}; copy it to every {where}")


@app.command()
def follow(
    url: Annotated[str, typer.Argument(help="A folder, or an s3://, az:// or gs:// URL.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A Hugging Face folder.")],
    once: Annotated[bool, typer.Option("--once", help="Update once, and exit.")] = False,
    every: Annotated[float, typer.Option(min=0.01, help="Seconds between polls.")] = 5,
    to: Annotated[int | None, typer.Option(min=1, help="Go to this number, and exit.")] = None,
    key: Key = None,
    vllm: Annotated[
        str | None, typer.Option(metavar="URL", help="A vLLM server that is to load each version.")
    ] = None,
    sglang: Annotated[str | None, typer.Option(metavar="URL", help="Or an SGLang server.")] = None,
) -> None:
    """Keep a folder, and a server that can read it, at the newest published weights."""
    console = plain_console()
    if vllm and sglang:
        raise InputError("give --vllm or --sglang, not both")
    server = Vllm(vllm, folder) if vllm else Sglang(sglang, folder) if sglang else None
    follower = Follower(url, folder, key=read_key_file(key) or NO_KEY)
    for ending in signal.SIGTERM, signal.SIGHUP:  # A paused server is then resumed.
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, signal.default_int_handler)
    if server is not None:
        with suppress(ServerError):
            server.version()  # This resumes one that was left paused, even if the store is down.
    if not once and to is None:
        with suppress(KeyboardInterrupt):
            keep_following(follower, every, console.print, server)
    elif publication := update(follower, server, to):
        console.print(describe_publication(publication))
    else:
        raise StoreError("nothing is published there")


@patch.command("create")
def create_patch(old: Weights, new: Weights, output: Output, key: Key = None) -> None:
    """Write the patch that turns OLD into NEW."""
    secret = read_key_file(key)
    skipped = files.create_file(old, new, output, secret and followers_key(secret))
    console = plain_console()
    console.print(f"wrote {output}, {output.stat().st_size:,} bytes")
    if skipped:
        console.print(f"left out: {', '.join(map(repr, skipped))}")


@patch.command("apply")
def apply_patch(old: Weights, file: PatchFile, output: Output, key: Key = None) -> None:
    """Write what PATCH turns OLD into."""
    files.apply_file(old, file, output, read_key_file(key))
    plain_console().print(f"wrote {output}")


@patch.command("inspect")
def inspect_patch(file: PatchFile, key: Key = None) -> None:
    """Check a patch's own integrity, and say what it holds."""
    facts = files.inspect_file(file, read_key_file(key))
    for label, fact in facts.items():
        plain_console().print(f"{label:<8} {fact}")


def update(follower: Follower, server: Server | None, to: int | None = None) -> Publication | None:
    """Update the folder while the server goes on serving, and only then have it load."""
    publication = follower.update(to)
    if server is not None and publication is not None:
        server.serve(publication)
    return publication


def keep_following(
    follower: Follower, every: float, say: Callable[[str], None], server: Server | None = None
) -> None:
    """Poll for ever, and report each change of status. The store and the server are outwaited."""
    last_status = None
    while True:
        try:
            status = describe_publication(update(follower, server))
        except (FormatError, StoreError, ServerError) as error:
            status = f"{error}; still trying"
        if status != last_status:
            say(status)
        last_status = status
        time.sleep(every)


def describe_publication(publication: Publication | None) -> str:
    if publication is None:
        return "nothing is published yet"
    return f"publication {publication.number}: step {publication.step}, {publication.digest}"
