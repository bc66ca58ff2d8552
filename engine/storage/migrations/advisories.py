"""Migration of a source's advisories, which format 1 did not have."""

from midwatch.engine.storage.migrations.documents import Document


def upgrade_advisories(source: Document) -> None:
    source["advisories"] = None  # The source then builds its statistics from its history.
