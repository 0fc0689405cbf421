"""The command line: the commands that train, and beside them the library's own."""

import signal
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from diloco_recipes.errors import (
    InputError,
    IslandError,
    StoppedError,
    describe,
    how_to_install,
    one_line,
)
from diloco_recipes.island import (
    HEARTBEAT_TIMEOUT,
    JOIN_TIMEOUT,
    serve_lighthouse,
)
from diloco_recipes.schema import Config, describe_keys
from diloco_sparse import DiLoCoError, StoreError, WaitTimeoutError, cli
from diloco_sparse.cli import Output, plain_console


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

_RECIPES = "datasets", "jinja2", "matplotlib", "omegaconf", "transformers", "wandb"

Settings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="SETTINGS",
        help="A YAML recipe if you have one, then KEY=VALUE pairs, such as "
        "model=distilbert/distilgpt2 data.train=notes.txt islands=3 rounds=20. "
        "`diloco-sparse keys` lists them all.",
    ),
]


def _require_extra(*more: str) -> None:
    if missing := [name for name in (*_RECIPES, *more) if find_spec(name) is None]:
        raise InputError(f"this command needs {', '.join(missing)}: {how_to_install('recipes')}")


def _load(settings: list[str] | None, *unused: str) -> Config:
    _require_extra()
    from diloco_recipes.config import load_config

    return load_config(settings or (), unused=unused)


def _print_version(asked: bool) -> None:
    if asked:
        plain_console().print(f"diloco-sparse {version('diloco-sparse')}")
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
    from diloco_recipes import experiment

    experiment.compare(config, plain_console())


@app.command()
def run(settings: Settings = None) -> None:
    """Train once: on local islands, or as one site of several."""
    config = _load(settings)
    from diloco_recipes import experiment

    experiment.run(config, plain_console())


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
    from diloco_recipes import estimate

    estimate.estimate(config, rounds, price, step_seconds, plain_console())


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Such as runs/NAME.")],
    output: Annotated[Path, typer.Option("--output", "-o")] = Path("report.html"),
) -> None:
    """Make the table, the plot and an HTML page for finished or running runs."""
    _require_extra()
    from diloco_recipes import report

    report.report(runs, output, plain_console())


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
        raise StoreError(f"wandb did not save the view: {one_line(error)}") from None
    plain_console().print(f"view     {view.url}")


@app.command()
def export(output: Output, settings: Settings = None) -> None:
    """Write the newest weights in a run's bucket as a model. Give it the settings of `run`."""
    config = _load(settings, "site.island", "data.train")
    from diloco_recipes import export

    export.export(config, output, plain_console())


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
    from diloco_recipes.doctor import examine

    for finding in examine(config, peer or (), wait):
        style = {"ok": None, "warn": "yellow", "FAIL": "red"}[finding.verdict]
        console.print(f"{finding.verdict:<5} {finding.topic:<11} {finding.text}", style=style)
        if finding.cure:
            console.print(f"{'':<17} cure: {finding.cure}")
        failed |= finding.verdict == "FAIL"
    raise typer.Exit(int(failed))
