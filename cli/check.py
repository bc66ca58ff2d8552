"""`midwatch check`."""

import os
from collections.abc import Iterable
from pathlib import Path

import click

from midwatch.cli.options import config_option
from midwatch.cli.progress import print_progress_lines
from midwatch.cli.terminal import escape_unprintable
from midwatch.daemon.settings.schema import (
    BridgeSettings,
    HttpSettings,
    LoginSettings,
    Settings,
    load_settings,
)
from midwatch.engine.errors import InputError
lazy from midwatch.cli.database_summary import summarize_database
lazy from midwatch.cli.listen import show_messages
lazy from midwatch.daemon.mqtt.connection import create_tls_context
lazy from midwatch.daemon.web.access import build_access_policy
lazy from midwatch.daemon.web.discovery import read_token
lazy from midwatch.daemon.web.tls import build_tls_adapter

_SYSTEMD_CREDENTIALS = "/run/credentials"


@click.command()
@config_option
@click.option("--listen", is_flag=True, help="Show what live messages decode to.")
@click.option("--count", type=click.IntRange(1), help="Stop listening after this many messages.")
@click.option("--seconds", type=click.FloatRange(0), help="Stop listening after this long.")
@click.option(
    "--all",
    "show_all",
    is_flag=True,
    help="List every imported channel and omission, or with --listen every sample.",
)
def command(
    config: Path | None, listen: bool, count: int | None, seconds: float | None, show_all: bool
) -> None:
    """Validate the settings, and the database, secrets and certificates that they name.

    With --listen, also connect to the broker under a client id of its own, and show each
    message's samples, or why it has none, until Ctrl-C. Nothing is stored or published.
    """
    if not listen and (count or seconds is not None):
        raise click.UsageError("--count and --seconds go with --listen")
    with print_progress_lines(lambda: "Still reading the settings and their database"):
        settings = load_settings(config)
    logins = {"mqtt": settings.mqtt} | {
        f"bridges.{name}": bridge for name, bridge in settings.bridges.items()
    }
    for key, login in logins.items():
        try:
            _check_login(key, login)
        except InputError as error:
            raise InputError(f"{config}: {key}: {error}") from None
    try:
        _check_http(settings.http)
    except InputError as error:
        raise InputError(f"{config}: {error}") from None
    click.echo(f"{config} is valid." if config else "No --config given; these are the defaults.")
    for label, text in _summarize_settings(settings):
        click.echo(f"  {label:<10}{text}")
    if settings.database.has_files:
        for line in summarize_database(settings, show_all and not listen):
            click.echo("\n".join(map(escape_unprintable, line.split("\n", 1))))
    if listen:
        show_messages(settings, count, seconds, show_all)


def _can_read_secrets(key: str, secrets: Iterable[Path | str | None]) -> bool:
    """Return False, with a note, if a file or credential name in `secrets` needs systemd."""
    for secret in filter(None, secrets):
        if (
            secret.is_relative_to(_SYSTEMD_CREDENTIALS)
            if isinstance(secret, Path)
            else "CREDENTIALS_DIRECTORY" not in os.environ
        ):
            click.echo(
                f"{key}: the systemd credential {str(secret)!r} cannot be checked from here."
            )
            return False
    return True


def _check_login(key: str, login: LoginSettings) -> None:
    if _can_read_secrets(key, [login.password_file, login.password_credential]):
        login.read_password()
    if isinstance(login, BridgeSettings) and _can_read_secrets(
        key, [login.token_file, login.token_credential]
    ):
        login.read_token()
    if login.tls and _can_read_secrets(key, [login.tls.ca, login.tls.cert, login.tls.key]):
        create_tls_context(login.tls)


def _check_http(http: HttpSettings) -> None:
    shared_token = ""
    if http.token_file and _can_read_secrets("http", [http.token_file]):
        shared_token = read_token(http.token_file)
    secrets = [user.token_file or user.token_credential for user in http.users.values()]
    if http.proxy:
        secrets.append(http.proxy.secret_file or http.proxy.secret_credential)
    if secrets and _can_read_secrets("http", secrets):
        build_access_policy(http, shared_token)
    if http.tls and _can_read_secrets("http.tls", [http.tls.cert, http.tls.key]):
        build_tls_adapter(http.tls)


def _summarize_settings(settings: Settings) -> list[tuple[str, str]]:
    mqtt = settings.mqtt
    limit_count = sum(entry.has_checks for entry in settings.channels.values())
    limits = f"configured for {limit_count} of {len(settings.channels)} channel entries"
    budget = f"{settings.false_alarms_per_month:g}"
    return [
        ("broker", f"{mqtt.host}:{mqtt.port}{' over TLS' if mqtt.tls else ''} as {mqtt.client_id}"),
        *(("reads", f"{entry.filter} ({entry.format})") for entry in settings.subscriptions),
        ("detector", f"{settings.detector}; false alarms a month for each source: {budget}"),
        ("limits", limits + ", and by the database" * settings.database.has_files),
        ("alerts", ", ".join([settings.alerts.topics.episodes, *settings.bridges])),
        ("state", str(settings.state_dir)),
    ]
