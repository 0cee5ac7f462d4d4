"""`gradlint probe NAME`: one subcommand for each probe, with options made from its params."""

import inspect
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from gradlint.cli import options, printing
from gradlint.cli.exits import ExitStatus, FailOn
from gradlint.probes import Probe
from gradlint.probes.registry import installed
from gradlint.scan.config import values
from gradlint.scan.config.model import Config, ProbeSettings

# Keeps a probe's params apart from the arguments of `run`.
_PREFIX = "param_"
Fault = Annotated[str | None, typer.Option(metavar="NAME", help="Simulate a known fault. The run is not saved.")]


def _parameter(probe: type[Probe], name: str) -> inspect.Parameter:
    field = probe.model_fields[name]
    if name == "target":
        choices, text = list(probe.targets), "The implementations to examine. [default: all]"
    else:
        default = options.as_typed(field.default)
        choices, text = values.choices(probe, name), f"{field.description or ''} [default: {default}]"
    metavar = "|".join(choices) or ("N,.." if field.annotation in (int, float) else "TEXT,..")
    option = typer.Option(options.flag(name), metavar=metavar, help=text, autocompletion=lambda: choices)
    annotation = Annotated[list[str] | None, option]
    return inspect.Parameter(_PREFIX + name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _command(probe: type[Probe]) -> Any:
    def run(
        *,
        context: typer.Context,
        fault: Fault = None,
        device: options.Device = None,
        dtype: options.Dtype = None,
        axes: options.Axes = None,
        seed: options.Seed = None,
        seeds: options.Seeds = None,
        timeout: options.Timeout = None,
        fail_on: options.Threshold = FailOn.fail,
        as_json: options.Json = False,
        verbose: options.Verbose = 0,
        **params: list[str] | None,
    ) -> None:
        sweeps = {}
        for key, texts in ({name.removeprefix(_PREFIX): v for name, v in params.items()} | {"dtype": dtype}).items():
            if texts:
                with values.at(options.flag(key)):
                    sweeps[key] = values.sweep(probe, key, values.split(texts))
        if fault is not None:
            from gradlint import faults

            fault = faults.find(probe.name, fault).name
        settings = options.settings(device=device, axes=axes, seed=seed, seeds=seeds, timeout=timeout)
        report = printing.scan_and_save(
            Config({probe.name: ProbeSettings(sweeps)}, fault=fault, **settings), context.obj
        )
        swept = any(len(sweeps.get(name, ())) > 1 for name in probe.param_names())
        printing.finish(report, fail_on, as_json, max(verbose, swept))

    own = [_parameter(probe, name) for name in (*probe.param_names(), "target")]
    parameters = [*own, *list(inspect.signature(run).parameters.values())[:-1]]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    single = typer.Typer(add_completion=False, rich_markup_mode=None)
    epilog = "A list, as in 8,512, sweeps a param. With no param given, the probe's own cases run."
    # A param may be spelled as in a config: --sampling_ratio.
    settings = {"token_normalize_func": lambda token: token.lower().replace("_", "-")}
    single.command(probe.name, help=probe.__doc__, epilog=epilog, context_settings=settings)(run)
    return typer.main.get_command(single)


class _Probes(TyperGroup):
    """Builds a probe's subcommand only when it is asked for."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(installed().probes)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if ctx.resilient_parsing and values.plain(cmd_name) not in installed().probes:
            return None
        return _command(installed().find(cmd_name))


app = typer.Typer(cls=_Probes, subcommand_metavar="NAME [--PARAM VALUE]...")


@app.callback(invoke_without_command=True)
def _root(context: typer.Context) -> None:
    """Run one probe, at params that you choose.

    `gradlint probe NAME --help` lists a probe's params.
    """
    if context.invoked_subcommand is None:
        typer.echo(context.get_help(), err=True)
        raise typer.Exit(ExitStatus.BAD_INPUT)
