"""The `feedline` command."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import click

import feedline
from feedline import daemon, looking_commands, options
from feedline.broker.online.service import StoreSettings
from feedline.broker.server import Broker
from feedline.export_command import export
from feedline.producer.supervisor import ProducerSettings, Supervisor
from feedline.protocol import keys
from feedline.protocol.address import LOCAL, Address, broker_address, listen
from feedline.protocol.errors import FeedlineError
from feedline.protocol.limits import DEFAULT_PORT, SAMPLE_TIMEOUT_S
from feedline.protocol.logs import FORMAT_VARIABLE, log_to_stderr
from feedline.protocol.text import parse_bytes, plain
from feedline.store_command import remove, store_options

log = logging.getLogger("feedline")


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except FeedlineError as error:
            if ctx.meta.get("log format") == "json":
                log.error("%s", error)
                ctx.exit(1)
            raise click.ClickException(plain(error, keep="\n")) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(feedline.__version__, prog_name="feedline")
def main() -> None:
    """Feedline feeds training jobs. Start a broker and producers, in any order, and subscribe from Python."""
    log_to_stderr("text")


for _command in (looking_commands.status, looking_commands.inspect, looking_commands.bench, export, remove):
    main.add_command(_command)


def _all_of(*decorators: options.Decorator) -> options.Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _log_as(context: click.Context, _: object, form: str) -> None:
    if not context.resilient_parsing:
        context.meta["log format"] = os.environ[FORMAT_VARIABLE] = form  # For a producer's children too.
        log_to_stderr(form)


_log_format = click.option(
    "--log-format",
    type=click.Choice(["text", "json"], case_sensitive=False),
    default="text",
    envvar=FORMAT_VARIABLE,
    show_envvar=True,
    callback=_log_as,
    expose_value=False,
)
_bind = click.option(
    "--bind", default=f"{LOCAL}:{DEFAULT_PORT}", metavar="HOST:PORT", help="0.0.0.0 admits other hosts."
)
_metrics = click.option(
    "--metrics",
    metavar="HOST:PORT",
    help="Serve /metrics for Prometheus, and /healthz. They need no key. [default: off]",
)
_producing = _all_of(
    click.argument("targets", nargs=-1, required=True, metavar="[NAME=]FILE.py:ATTRIBUTE..."),
    click.option("--workers", type=click.IntRange(1, 4096), help="Processes that run your code. [default: the cores]"),
    click.option("--memory", metavar="SIZE", help="For rows that are made and not yet read. [default: up to 4GiB]"),
    click.option(
        "--sample-timeout",
        type=options.seconds,
        metavar="SECONDS",
        default=SAMPLE_TIMEOUT_S,
        help="How long one sample may take before its worker counts as hung.",
    ),
    click.option(
        "--advertise", metavar="HOST[:PORT]", help="Where trainers reach this producer, if not where the broker does."
    ),
    options.port("--data-port", "The port that trainers fetch rows from."),
)


def _settings(targets: tuple[str, ...], memory: str | None, sample_timeout: float, **others: Any) -> ProducerSettings:
    memory_bytes = None if memory is None else parse_bytes(memory)
    return ProducerSettings(list(targets), memory_bytes=memory_bytes, sample_timeout_s=sample_timeout, **others)


def _brokers_key() -> keys.Key:
    path = keys.key_path()
    if not path.exists() and keys.create_key(path):
        log.info("made the key file %s; copy it to every machine that takes part", plain(path))
    key = keys.read_key(path)
    assert key
    return key


@main.command()
@_bind
@options.port("--data-port", "The port for rows that are relayed.")
@_metrics
@_log_format
@store_options
def broker(bind: str, data_port: int, metrics: str | None, store: StoreSettings) -> None:
    """Run a broker, which decides who makes what and tells trainers where it is."""
    with listen(Address.parse(bind)) as listener, daemon.running() as (loop, roles):
        started = roles.enter_context(closing(Broker(loop, listener, _brokers_key(), data_port, store)))
        daemon.add_metrics(loop, roles, started, metrics)
    log.info("stopped")


@main.command()
@_producing
@options.broker
@_log_format
@click.option("--relay", is_flag=True, help="Send rows through the broker, where trainers can't reach this host.")
def produce(broker: str | None, **settings: Any) -> None:
    """Run pipelines for a broker, as in: feedline produce pipeline.py:train pipeline.py:val"""
    os.environ["FEEDLINE_BROKER"] = str(broker_address(broker))  # For a Variable or Writer in the pipelines' code.
    with daemon.running() as (loop, roles):
        roles.enter_context(closing(Supervisor(loop, _settings(**settings), broker_address(broker), keys.key_path())))
    log.info("stopped")


@main.command()
@_producing
@_bind
@_metrics
@_log_format
@store_options
def serve(bind: str, metrics: str | None, store: StoreSettings, **settings: Any) -> None:
    """Run a broker and a producer together."""
    with listen(Address.parse(bind)) as listener, daemon.running() as (loop, roles):
        started = daemon.add_both(loop, roles, listener, _brokers_key(), _settings(**settings), store)
        daemon.add_metrics(loop, roles, started, metrics)
    log.info("stopped")


@main.command()
@click.argument("path", required=False, type=click.Path(path_type=Path))
def keygen(path: Path | None) -> None:
    """Make a key file at PATH, or else where Feedline looks for one. An existing file is never replaced."""
    path = path or keys.key_path()
    if not keys.create_key(path):
        raise FeedlineError(f"{path} already exists. Delete it first if you mean to lock out all who have that key.")
    click.echo(f"Wrote {plain(path)}. Copy it to every machine, and name it in FEEDLINE_KEY_FILE.")
