"""The command line: the commands that train and look after runs, and the library's own."""

import signal
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from diloco_recipes import network, replay
from diloco_recipes.errors import HOW_TO_INSTALL, InputError, StoppedError, describe, writing
from diloco_recipes.schema import Config, describe_keys
from diloco_recipes.status import show_run, show_store
from diloco_sparse import DiLoCoError, WaitTimeoutError, cli
from diloco_sparse.cli import Key, plain_console
from diloco_sparse.history import History
from diloco_sparse.keys import fingerprint, load_key
from diloco_sparse.patches import Store

_STATUSES = {InputError: 2, WaitTimeoutError: 75}  # 75 is EX_TEMPFAIL.
_HELP = "A YAML recipe if you have one, then KEY=VALUE pairs, such as model=distilbert/distilgpt2 "
_HELP += "data.train=notes.txt islands=3 rounds=20. `diloco-sparse keys` lists them all."
_EITHER = "A run's bucket, or a store of weights."
_JOIN = typer.Option(min=0, help="Seconds that a round waits for a live but late island.")
_HEARTBEAT = typer.Option(min=0.2, help="Seconds of silence after which an island is gone.")
Settings = Annotated[list[str] | None, typer.Argument(metavar="SETTINGS", help=_HELP)]
Url = Annotated[str, typer.Argument(help="The run's bucket.")]
Round = Annotated[int | None, typer.Option(help="As `status` counts it. By default the newest.")]


class _Commands(TyperGroup):
    """Ends any command that fails with one line, and with a status that tells the kind."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except StoppedError as error:
            message, status = str(error), 130
        except ModuleNotFoundError as error:  # A command imports what it needs only when it runs.
            message, status = f"error: {error}; {HOW_TO_INSTALL.format('recipes')}", 2
        except (InputError, DiLoCoError, OSError) as error:
            message = f"error: {describe(error) if isinstance(error, OSError) else error}"
            status = next((n for kind, n in _STATUSES.items() if isinstance(error, kind)), 1)
        plain_console(stderr=True).print(*message.splitlines(), style="red")
        raise typer.Exit(status)


app = typer.Typer(
    cls=_Commands,
    help="Train across slow links with DiLoCo, sending only the updates that matter.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # Typer's tracebacks can show local variables, such as the key.
)
app.add_typer(cli.app)


def _load(settings: list[str] | None, *unused: str) -> Config:
    from diloco_recipes.config import load_config

    return load_config(settings or (), unused=unused)


@app.callback(invoke_without_command=True)
def _options(asked: Annotated[bool, typer.Option("--version", help="Show it.")] = False) -> None:
    if asked:
        plain_console().print(f"diloco-sparse {version('diloco-sparse')}")
        raise typer.Exit


@app.command()
def compare(settings: Settings = None) -> None:
    """Compare sparse training with pooled and with dense DiLoCo. With no settings, run the demo."""
    from diloco_recipes import experiment

    experiment.compare(_load(settings or ["demo"]), plain_console())


@app.command()
def run(settings: Settings = None) -> None:
    """Train once: on local islands, or as one site of several."""
    from diloco_recipes import experiment

    experiment.run(_load(settings), plain_console())


@app.command()
def estimate(
    settings: Settings = None,
    rounds: Annotated[int, typer.Option(min=1, help="How many to train, at most.")] = 10,
    price: Annotated[float, typer.Option(min=0, help="Dollars for a GB of egress.")] = 0.09,
    step_seconds: Annotated[float | None, typer.Option(min=1e-6, help="At your sites.")] = None,
) -> None:
    """Train a few rounds of a recipe here, and estimate the real run's traffic, link and cost."""
    from diloco_recipes import experiment

    config = _load(settings, "site.island", "name", "publish")
    experiment.estimate(config, rounds, price, step_seconds, plain_console())


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Such as runs/NAME.")],
    output: Annotated[Path, typer.Option("--output", "-o")] = Path("report.html"),
) -> None:
    """Make the table, the plot and an HTML page for finished or running runs."""
    from diloco_recipes import report

    report.report(runs, output, plain_console())


@app.command()
def keys() -> None:
    """List the settings that `run` and `compare` take, with their defaults."""
    for key, default, meaning in describe_keys():
        plain_console().print(f"{key}={default}\n    {meaning}")


@app.command("wandb-view")
def wandb_view(
    entity: Annotated[str, typer.Argument(help="Your wandb user or team.")],
    project: Annotated[str, typer.Argument()] = "diloco-sparse",
    reward: Annotated[bool, typer.Option("--reward", help="For RL, in place of the loss.")] = False,
) -> None:
    """Save a view in a wandb project that puts sparse runs beside pooled and dense ones."""
    from diloco_recipes.report import comparison_view

    with writing("the view to wandb"):
        view = comparison_view(entity, project, "reward" if reward else "loss").save()
    plain_console().print(f"view     {view.url}")


@app.command()
def status(url: Annotated[str, typer.Argument(help=_EITHER)], key: Key = None) -> None:
    """Show a run's round, its sites and the time left, or a store's newest publication."""
    try:
        show_run(History(url, key), plain_console())
    except InputError:
        is_there = "://" in url or Path(url).expanduser().is_dir()  # A missing folder is not made.
        if not (is_there and show_store(Store(url, load_key(key)), plain_console())):
            raise


@app.command()
def export(
    arguments: Annotated[list[str] | None, typer.Argument(metavar="URL [SETTINGS]")] = None,
    round: Round = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Or round-N.")] = None,
    key: Key = None,
) -> None:
    """Write a round's shared model. The settings of `run` give it any weights that are frozen."""
    from diloco_recipes import upkeep

    upkeep.export(arguments or [], round, output, key, plain_console())


@app.command()
def fork(
    url: Url,
    new: Annotated[str, typer.Argument(help="An empty path, at which the sites go on.")],
    settings: Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE...")] = None,
    round: Round = None,
    key: Key = None,
    new_key: Annotated[Path | None, typer.Option(metavar="FILE", help="Or the same key.")] = None,
) -> None:
    """Start a new path from a round: to roll back, remove a site, or change the key or settings."""
    run, model, labels, sgd = History(url, key), None, None, None
    if settings:
        from diloco_recipes import upkeep

        model, labels, sgd = upkeep.changes(run, settings)
    run.fork(replay.reader(run, round, model), new, new_key or key, labels, sgd)
    made = History(new, new_key or key)
    begins = f"{made.log.store.name} begins at round {made.shown(made.newest)}"
    plain_console().print(f"{begins}, with the key {fingerprint(made.key)}")


@app.command()
def trim(url: Url, key: Key = None, yes: Annotated[bool, typer.Option("--yes")] = False) -> None:
    """Delete all but the last weights of a finished run, after asking."""
    (run := History(url, key)).require_finished()
    name, reader = run.log.store.name, replay.reader(run, None)
    if yes or typer.confirm(f"{name} has {run.contents()}. Delete all but the last?", abort=True):
        run.trim(reader)
    plain_console().print(f"bucket   {run.contents()}")


@app.command()
def lighthouse(
    address: Annotated[str, typer.Argument(help="HOST:PORT to listen on. Use a private address.")],
    min_islands: Annotated[int, typer.Option(min=1, help="How many islands a round needs.")],
    join_timeout: Annotated[float, _JOIN] = network.JOIN_TIMEOUT,
    heartbeat_timeout: Annotated[float, _HEARTBEAT] = network.HEARTBEAT_TIMEOUT,
) -> None:
    """Start the lighthouse through which sites on one private network find one another."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    server = network.serve_lighthouse(address, min_islands, join_timeout, heartbeat_timeout)
    with suppress(KeyboardInterrupt), server as url:
        plain_console().print(f"lighthouse at {url}; a round needs {min_islands} islands")
        while True:
            signal.pause()


@app.command()
def doctor(
    settings: Settings = None,
    peer: Annotated[list[str] | None, typer.Option(help="HOST[:PORT] of another doctor.")] = None,
    wait: Annotated[float, typer.Option(min=0, help="Seconds to wait for the peers.")] = 120,
) -> None:
    """Check a site before a long run. Give it the settings of `run`."""
    from diloco_recipes.doctor import Doctor

    raise typer.Exit(int(not Doctor(_load(settings), plain_console()).examine(peer or (), wait)))
