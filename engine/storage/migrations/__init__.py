"""Upgrades format 1 to format 2. The names of format 1 appear only in this package.

A migration edits a decoded MessagePack document in place. It uses no class of the engine, since
those describe the current format only.
"""

from collections.abc import Callable

from midwatch.engine.storage.migrations.advisories import upgrade_advisories
from midwatch.engine.storage.migrations.alarms import upgrade_alarms
from midwatch.engine.storage.migrations.aliases import upgrade_aliases
from midwatch.engine.storage.migrations.checks import upgrade_checks
from midwatch.engine.storage.migrations.documents import Document
from midwatch.engine.storage.migrations.episodes import upgrade_episodes
from midwatch.engine.storage.migrations.models import upgrade_bundle
from midwatch.engine.storage.migrations.pipeline import upgrade_pipeline
from midwatch.engine.storage.migrations.staleness import upgrade_staleness
from midwatch.engine.storage.migrations.telemetry import upgrade_telemetry

# By envelope kind, in the order in which they run.
_MIGRATIONS: dict[str, list[Callable[[Document], None]]] = {
    "source snapshot": [
        upgrade_telemetry,
        upgrade_episodes,
        upgrade_checks,
        upgrade_staleness,
        upgrade_pipeline,
        upgrade_alarms,
        upgrade_advisories,
    ],
    "model bundle": [upgrade_bundle],
    "aliases": [upgrade_aliases],
}


def upgrade_document(kind: str, document: Document) -> None:
    """Raise KeyError if `document` lacks a field of format 1."""
    for migrate in _MIGRATIONS[kind]:
        migrate(document)
