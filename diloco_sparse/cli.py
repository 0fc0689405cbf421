"""The command line. `follow`, `patch` and the other light commands need no extra."""

import signal
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from typer.core import TyperGroup

from diloco_sparse import DiLoCoError, Follower, StoreError, WaitTimeoutError
from diloco_sparse.extras import how_to_install
from diloco_sparse.integrations.servers import ServerError, Sglang, Vllm
from diloco_sparse.patches import files
from diloco_sparse.patches.codec.container import followers_key
from diloco_sparse.training.commands.follow import describe_publication, keep_following, update
from diloco_sparse.training.config.errors import (
    InputError,
    IslandError,
    StoppedError,
    describe,
    one_line,
)
from diloco_sparse.training.config.keyfile import read_key_file, write_key
from diloco_sparse.training.config.schema import Config, describe_keys
from diloco_sparse.training.runtime.lighthouse import (
    HEARTBEAT_TIMEOUT,
    JOIN_TIMEOUT,
    serve_lighthouse,
)
from diloco_sparse.wire.keys import NO_KEY


class _Commands(TyperGroup):
    """Ends any command that fails with one line, and with a status that tells the kind."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except StoppedError as error:
            _console(stderr=True).print(str(error))
            raise typer.Exit(130) from None
        except (InputError, IslandError, DiLoCoError, OSError) as error:
            text = describe(error) if isinstance(error, OSError) and error.filename else str(error)
            _console(stderr=True).print("error:", *text.splitlines(), style="red")
            status = 75 if isinstance(error, WaitTimeoutError) else 1  # 75 is EX_TEMPFAIL.
            raise typer.Exit(2 if isinstance(error, InputError) else status) from None


app = typer.Typer(
    cls=_Commands,
    help="Train across slow links with DiLoCo, sending only the updates that matter.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # Typer's tracebacks can show local variables, such as the key.
)
patch = typer.Typer(help="Bit-exact patches between checkpoints.", no_args_is_help=True)
app.add_typer(patch, name="patch")

_RECIPES = "datasets", "jinja2", "matplotlib", "omegaconf", "transformers", "wandb"

Weights = Annotated[Path, typer.Argument(help="A safetensors file or a Hugging Face folder.")]
PatchFile = Annotated[Path, typer.Argument(metavar="PATCH")]
Output = Annotated[Path, typer.Option("--output", "-o", help="It must not exist yet.")]
Key = Annotated[Path | None, typer.Option(metavar="FILE", help="By default, the environment's.")]
Settings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="SETTINGS",
        help="A YAML recipe if you have one, then KEY=VALUE pairs, such as "
        "model=distilbert/distilgpt2 data.train=notes.txt islands=3 rounds=20. "
        "`diloco-sparse keys` lists them all.",
    ),
]


def _console(*, stderr: bool = False) -> Console:
    """A console that prints paths and names as they are, whatever brackets or colons they hold."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def _require_extra(*more: str) -> None:
    if missing := [name for name in (*_RECIPES, *more) if find_spec(name) is None]:
        raise InputError(f"this command needs {', '.join(missing)}: {how_to_install('recipes')}")


def _load(settings: list[str] | None, *unused: str) -> Config:
    _require_extra()
    from diloco_sparse.training.config.load import load_config

    return load_config(settings or (), unused=unused)


def _print_version(asked: bool) -> None:
    if asked:
        _console().print(f"diloco-sparse {version('diloco-sparse')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def compare(settings: Settings = None) -> None:
    """Compare sparse training with pooled and with dense DiLoCo. With no settings, run the demo."""
    config = _load(settings or ["demo"])
    from diloco_sparse.training.commands import experiment

    experiment.compare(config, _console())


@app.command()
def run(settings: Settings = None) -> None:
    """Train once: on local islands, or as one site of several."""
    config = _load(settings)
    from diloco_sparse.training.commands import experiment

    experiment.run(config, _console())


@app.command()
def estimate(
    settings: Settings = None,
    rounds: Annotated[
        int | None, typer.Option(min=1, help="How many to train; by default 10.")
    ] = None,
    price: Annotated[float, typer.Option(min=0, help="Dollars for a GB of egress.")] = 0.09,
    step_seconds: Annotated[
        float | None, typer.Option(min=1e-6, help="The time of an inner step at your sites.")
    ] = None,
) -> None:
    """Train a few rounds of a recipe here, and estimate the real run's traffic, link and cost."""
    config = _load(settings, "site.island", "name", "publish")
    from diloco_sparse.training.commands import estimate

    estimate.estimate(config, rounds, price, step_seconds, _console())


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Such as runs/NAME.")],
    output: Annotated[Path, typer.Option("--output", "-o")] = Path("report.html"),
) -> None:
    """Make the table, the plot and an HTML page for finished or running runs."""
    _require_extra()
    from diloco_sparse.training.commands import report

    report.report(runs, output, _console())


@app.command()
def keys() -> None:
    """List the settings that `run` and `compare` take, with their defaults."""
    console = _console()
    for key, default, meaning in describe_keys():
        console.print(f"{key}={default}", style="bold")
        console.print(f"    {meaning}")


@app.command("wandb-view")
def wandb_view(
    entity: Annotated[str, typer.Argument(help="Your wandb user or team.")],
    project: Annotated[str, typer.Argument()] = "diloco-sparse",
    reward: Annotated[bool, typer.Option("--reward", help="For RL, in place of the loss.")] = False,
) -> None:
    """Save a view in a wandb project that puts sparse runs beside pooled and dense ones."""
    _require_extra("wandb_workspaces")
    from diloco_sparse.integrations.wandb_view import comparison_view

    try:
        view = comparison_view(entity, project, "reward" if reward else "loss").save()
    except Exception as error:
        raise StoreError(f"wandb did not save the view: {one_line(error)}") from None
    _console().print(f"view     {view.url}")


@app.command()
def status(
    url: Annotated[str, typer.Argument(help="The run's site.bucket.")], key: Key = None
) -> None:
    """Show a run's round, its sites and the time left, from its bucket."""
    from diloco_sparse.training.commands.status import show_status

    show_status(url, read_key_file(key), _console())


@app.command()
def export(output: Output, settings: Settings = None) -> None:
    """Write the newest weights in a run's bucket as a model. Give it the settings of `run`."""
    config = _load(settings, "site.island", "data.train")
    from diloco_sparse.training.commands import export

    export.export(config, output, _console())


@app.command()
def lighthouse(
    address: Annotated[str, typer.Argument(help="HOST:PORT to listen on. Use a private address.")],
    min_islands: Annotated[int, typer.Option(min=1, help="How many islands a round needs.")],
    join_timeout: Annotated[
        float, typer.Option(min=0, help="Seconds that a round waits for a live but late island.")
    ] = JOIN_TIMEOUT,
    heartbeat_timeout: Annotated[
        float, typer.Option(min=0.2, help="Seconds of silence after which an island is gone.")
    ] = HEARTBEAT_TIMEOUT,
) -> None:
    """Start the lighthouse through which sites on one private network find one another."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        serve_lighthouse(
            address, min_islands, join_timeout=join_timeout, heartbeat_timeout=heartbeat_timeout
        ) as url,
    ):
        _console().print(f"lighthouse at {url}; a round needs {min_islands} islands")
        while True:
            signal.pause()


@app.command()
def doctor(
    settings: Settings = None,
    peer: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST[:PORT]", help="A site where doctor also runs. Repeat for each."),
    ] = None,
    wait: Annotated[float, typer.Option(min=0, help="Seconds to wait for the peers.")] = 120,
) -> None:
    """Check a site before a long run. Give it the settings of `run`."""
    console, failed = _console(), False
    config = _load(settings)
    from diloco_sparse.training.commands.doctor import examine

    for finding in examine(config, peer or (), wait):
        style = {"ok": None, "warn": "yellow", "FAIL": "red"}[finding.verdict]
        console.print(f"{finding.verdict:<5} {finding.topic:<11} {finding.text}", style=style)
        if finding.cure:
            console.print(f"{'':<17} cure: {finding.cure}")
        failed |= finding.verdict == "FAIL"
    raise typer.Exit(int(failed))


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
    _console().print(f"wrote {file}, fingerprint {fingerprint}; copy it to every {where}")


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
    console = _console()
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
    console = _console()
    console.print(f"wrote {output}, {output.stat().st_size:,} bytes")
    if skipped:
        console.print(f"left out: {', '.join(map(repr, skipped))}")


@patch.command("apply")
def apply_patch(old: Weights, file: PatchFile, output: Output, key: Key = None) -> None:
    """Write what PATCH turns OLD into."""
    files.apply_file(old, file, output, read_key_file(key))
    _console().print(f"wrote {output}")


@patch.command("inspect")
def inspect_patch(file: PatchFile, key: Key = None) -> None:
    """Check a patch's own integrity, and say what it holds."""
    facts = files.inspect_file(file, read_key_file(key))
    for label, fact in facts.items():
        _console().print(f"{label:<8} {fact}")
