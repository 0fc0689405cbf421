"""The commands for keys and for weights: `keygen`, `follow` and `patch`."""

import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from diloco_sparse.errors import FormatError, InputError, StoreError
from diloco_sparse.integrations.engines import ServerError, Sglang, Vllm, serve
from diloco_sparse.keys import followers_key, load_key, require_key, write_key
from diloco_sparse.patches import Follower, files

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
def keygen(
    file: Annotated[Path, typer.Argument(help="Where to write the key.")],
    for_followers_of: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Derive the followers' key from this one.")
    ] = None,
) -> None:
    """Make the key that encrypts and authenticates a run's traffic."""
    islands_key = for_followers_of and require_key(for_followers_of)
    if for_followers_of and not islands_key:
        raise InputError("the followers of a run without a key need none")
    fingerprint = write_key(file, followers_key(islands_key) if islands_key else None)
    whom = "followers" if for_followers_of else "sites that are to take part"
    plain_console().print(f"wrote {file}, fingerprint {fingerprint}; copy it to the {whom}")


@app.command()
def follow(
    url: Annotated[str, typer.Argument(help="A folder, or an s3://, az:// or gs:// URL.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A Hugging Face folder.")],
    once: Annotated[bool, typer.Option("--once", help="Update once, and exit.")] = False,
    every: Annotated[float, typer.Option(min=0.01, help="Seconds between polls.")] = 5,
    to: Annotated[int | None, typer.Option(min=1, help="Go to this number, and exit.")] = None,
    wait_for: Annotated[int | None, typer.Option(min=0, help="First wait for this step.")] = None,
    key: Key = None,
    vllm: Annotated[str | None, typer.Option(metavar="URL", help="Update a vLLM server.")] = None,
    sglang: Annotated[str | None, typer.Option(metavar="URL", help="Or an SGLang server.")] = None,
) -> None:
    """Keep a folder, and a server that can read it, at the newest published weights."""
    if vllm and sglang:
        raise InputError("give --vllm or --sglang, not both")
    server = Vllm(vllm, folder) if vllm else Sglang(sglang, folder) if sglang else None
    follower = Follower(url, folder, key=key)
    for ending in signal.SIGTERM, signal.SIGHUP:  # A paused server is then resumed.
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, signal.default_int_handler)
    if server is not None:
        with suppress(ServerError):
            server.version()  # This resumes one that was left paused, even if the store is down.
    if wait_for is not None:
        follower.wait_for(wait_for)

    def update() -> str | None:
        """Update the folder while the server goes on serving, and only then have it load."""
        if (held := follower.update(to)) is not None and server is not None:
            serve(server, held.step, held.digest)
        return f"publication {held.number}: step {held.step}, {held.digest}" if held else None

    if once or to is not None:
        if (news := update()) is None:
            raise StoreError("nothing is published there")
        plain_console().print(news)
        return
    printed = None
    with suppress(KeyboardInterrupt):
        while True:
            try:
                news = update() or "nothing is published yet"
            except (FormatError, StoreError, ServerError) as error:
                news = f"{error}; still trying"
            if news != printed:
                plain_console().print(printed := news)
            time.sleep(every)


@patch.command("create")
def create_patch(old: Weights, new: Weights, output: Output, key: Key = None) -> None:
    """Write the patch that turns OLD into NEW."""
    secret = require_key(key)
    skipped = files.create_file(old, new, output, secret and followers_key(secret))
    plain_console().print(f"wrote {output}, {output.stat().st_size:,} bytes")
    if skipped:
        plain_console().print(f"left out: {', '.join(map(repr, skipped))}")


@patch.command("apply")
def apply_patch(old: Weights, file: PatchFile, output: Output, key: Key = None) -> None:
    """Write what PATCH turns OLD into."""
    files.apply_file(old, files.open_patch(file, load_key(key)), output)
    plain_console().print(f"wrote {output}")


@patch.command("inspect")
def inspect_patch(file: PatchFile, key: Key = None) -> None:
    """Check a patch's own integrity, and say what it holds."""
    opened, say = files.open_patch(file, load_key(key)), plain_console().print
    for index in range(len(opened.sections)):
        opened.body(index)
    share = opened.changed / max(opened.nbytes // 2, 1)
    cost = f", {opened.size / opened.changed:.2f} for each change" if opened.changed else ""
    carried = [repr(name) for name, data in opened.files.items() if isinstance(data, bytes)]
    say(f"base     {opened.base.hex() if opened.base else 'none: this is a snapshot'}")
    say(f"result   {opened.result.hex()}")
    say(f"tensors  {len(opened.schema):,}, of {opened.nbytes:,} bytes")
    say(f"changed  {opened.changed:,} 16-bit words, {share:.3%}")
    say(f"size     {opened.size:,} bytes{cost}")
    say(f"files    {', '.join(carried) or 'none'}")
