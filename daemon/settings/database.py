"""The `database` section, and what the rest of the settings require of the database."""

from collections.abc import Iterator
from typing import Annotated, Self

from pydantic import BeforeValidator, model_validator

from midwatch.daemon.settings.file_type import File
from midwatch.daemon.settings.packet_time import parse_bit_range
from midwatch.daemon.settings.subscriptions import Subscription
from midwatch.detectors.options import Options
from midwatch.engine.errors import InputError
from midwatch.engine.settings.resolver import find_nearest_name
lazy from midwatch.daemon.mission_database.loader import (
    MissionDatabase,
    import_database,
    read_snapshot,
)
lazy from midwatch.daemon.mission_database.roots import find_root_containers

FileList = Annotated[
    list[File], BeforeValidator(lambda value: value if isinstance(value, list) else [value])
]


class DatabaseSettings(Options):
    xtce: FileList = []
    csv: FileList = []
    # Not written by users. The content of each file, by path: a file that is here is not read.
    snapshots: dict[str, str] = {}

    @property
    def has_files(self) -> bool:
        return bool(self.xtce or self.csv)

    def load_database(self) -> MissionDatabase:
        """Import the snapshots. The result is cached, and must not be modified."""
        return import_database(
            *(
                tuple((str(path), self.snapshots[str(path)]) for path in paths)
                for paths in (self.xtce, self.csv)
            )
        )

    @model_validator(mode="after")
    def _read_files(self) -> Self:
        if self.has_files:
            try:
                for path in (*self.xtce, *self.csv):
                    if str(path) not in self.snapshots:
                        self.snapshots[str(path)] = read_snapshot(path)
                self.load_database()
            except InputError as error:
                raise ValueError(str(error)) from None
            self.model_fields_set.add("snapshots")
        return self


def find_packet_problems(
    subscription: Subscription, settings: DatabaseSettings
) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield the key path and the message of each reason why `subscription` cannot decode."""
    if not settings.xtce:
        yield ("format",), "ccsds needs the packet definitions in `database: {xtce: FILE}`"
        return
    database = settings.load_database()
    try:
        find_root_containers(database.packets, subscription.container)
    except ValueError as error:
        yield ("container",), str(error)
    for name in subscription.time.fields:
        if name not in database.scalars and not parse_bit_range(name):
            nearest = find_nearest_name(name, database.names)
            hint = f"did you mean {nearest}?" if nearest else "name one, or bits like `bits 48-79`"
            yield ("time", "fields", name), f"the database has no such parameter; {hint}"
