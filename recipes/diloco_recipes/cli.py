"""The command line: the commands that train, and beside them the library's own."""

import signal
from contextlib import suppress
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from diloco_recipes import network
from diloco_recipes.errors import InputError, IslandError, StoppedError, describe, how_to_install
from diloco_recipes.schema import describe_keys
from diloco_sparse import DiLoCoError, StoreError, WaitTimeoutError, cli
from diloco_sparse.cli import Output, plain_console

_RECIPES = "datasets", "jinja2", "matplotlib", "omegaconf", "transformers", "wandb"
_SETTINGS = (
    "A YAML recipe if you have one, then KEY=VALUE pairs, such as model=distilbert/distilgpt2 "
    "data.train=notes.txt islands=3 rounds=20. `diloco-sparse keys` lists them all."
)
Settings = Annotated[list[str] | None, typer.Argument(metavar="SETTINGS", help=_SETTINGS)]


class _Commands(TyperGroup):
    """Ends any command that fails with one line, and with a status that tells the kind."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except StoppedError as error:
            plain_console(stderr=True).print(str(error))
            raise typer.Exit(130) from None
        except (InputError, IslandError, DiLoCoError, OSError) as error:
            text = describe(error) if isinstance(error, OSError) and error.filename else str(error)
            plain_console(stderr=True).print("error:", *text.splitlines(), style="red")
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
app.add_typer(cli.app)


def _require_extra(*more: str) -> None:
    if missing := [name for name in (*_RECIPES, *more) if find_spec(name) is None]:
        raise InputError(f"this command needs {', '.join(missing)}: {how_to_install('recipes')}")


def _module(name: str) -> Any:
    """Import one of this package's modules only now, as the library's commands need no extra."""
    _require_extra()
    return import_module(f"diloco_recipes.{name}")


def _load(settings: list[str] | None, *unused: str) -> Any:
    return _module("config").load_config(settings or (), unused=unused)


@app.callback(invoke_without_command=True)
def _options(asked: Annotated[bool, typer.Option("--version", help="Show it.")] = False) -> None:
    if asked:
        plain_console().print(f"diloco-sparse {version('diloco-sparse')}")
        raise typer.Exit


@app.command()
def compare(settings: Settings = None) -> None:
    """Compare sparse training with pooled and with dense DiLoCo. With no settings, run the demo."""
    config = _load(settings or ["demo"])
    _module("experiment").compare(config, plain_console())


@app.command()
def run(settings: Settings = None) -> None:
    """Train once: on local islands, or as one site of several."""
    config = _load(settings)
    _module("experiment").run(config, plain_console())


@app.command()
def estimate(
    settings: Settings = None,
    rounds: Annotated[int, typer.Option(min=1, help="How many to train, at most.")] = 10,
    price: Annotated[float, typer.Option(min=0, help="Dollars for a GB of egress.")] = 0.09,
    step_seconds: Annotated[
        float | None, typer.Option(min=1e-6, help="The time of an inner step at your sites.")
    ] = None,
) -> None:
    """Train a few rounds of a recipe here, and estimate the real run's traffic, link and cost."""
    config = _load(settings, "site.island", "name", "publish")
    _module("experiment").estimate(config, rounds, price, step_seconds, plain_console())


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Such as runs/NAME.")],
    output: Annotated[Path, typer.Option("--output", "-o")] = Path("report.html"),
) -> None:
    """Make the table, the plot and an HTML page for finished or running runs."""
    _module("report").report(runs, output, plain_console())


@app.command()
def keys() -> None:
    """List the settings that `run` and `compare` take, with their defaults."""
    console = plain_console()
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
    from diloco_sparse.integrations.wandb import comparison_view

    try:
        view = comparison_view(entity, project, "reward" if reward else "loss").save()
    except Exception as error:
        raise StoreError(f"wandb did not save the view: {describe(error)}") from None
    plain_console().print(f"view     {view.url}")


@app.command()
def export(output: Output, settings: Settings = None) -> None:
    """Write the newest weights in a run's bucket as a model. Give it the settings of `run`."""
    config = _load(settings, "site.island", "data.train")
    _module("experiment").export(config, output, plain_console())


@app.command()
def lighthouse(
    address: Annotated[str, typer.Argument(help="HOST:PORT to listen on. Use a private address.")],
    min_islands: Annotated[int, typer.Option(min=1, help="How many islands a round needs.")],
    join_timeout: Annotated[
        float, typer.Option(min=0, help="Seconds that a round waits for a live but late island.")
    ] = network.JOIN_TIMEOUT,
    heartbeat_timeout: Annotated[
        float, typer.Option(min=0.2, help="Seconds of silence after which an island is gone.")
    ] = network.HEARTBEAT_TIMEOUT,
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
    peer: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST[:PORT]", help="A site where doctor also runs. Repeat for each."),
    ] = None,
    wait: Annotated[float, typer.Option(min=0, help="Seconds to wait for the peers.")] = 120,
) -> None:
    """Check a site before a long run. Give it the settings of `run`."""
    console, failed = plain_console(), False
    config = _load(settings)
    for finding in _module("doctor").examine(config, peer or (), wait):
        style = {"ok": None, "warn": "yellow", "FAIL": "red"}[finding.verdict]
        console.print(f"{finding.verdict:<5} {finding.topic:<11} {finding.text}", style=style)
        if finding.cure:
            console.print(f"{'':<17} cure: {finding.cure}")
        failed |= finding.verdict == "FAIL"
    raise typer.Exit(int(failed))
