"""Reads database files into snapshots, and imports snapshots.

The settings carry the snapshots, so that the journal is replayed with the database that was in
force, whatever has happened to the files since.
"""

import gc
from base64 import b64decode, b64encode
from compression import zstd
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from midwatch.daemon.mission_database.model import PacketDefinitions, Reference
from midwatch.daemon.mission_database.omissions import Omission, OmissionLog
from midwatch.daemon.mission_database.table import read_table
from midwatch.daemon.mission_database.xtce.importer import XtceImporter
from midwatch.daemon.mission_database.xtce.xml_tree import parse_xml
from midwatch.engine.errors import InputError
from midwatch.engine.settings.channel_schema import ChannelSettings, merge_channel_settings

MAX_FILE_BYTES = 128 * 2**20

type Snapshots = tuple[tuple[str, str], ...]  # The path and the snapshot of each file.


@dataclass(frozen=True)
class MissionDatabase:
    channels: dict[str, ChannelSettings]  # Under every name of each channel.
    names: list[str]  # One for each channel.
    scalars: dict[str, Reference]  # By each name of an XTCE channel.
    packets: PacketDefinitions
    omissions: list[Omission]


def read_snapshot(path: Path) -> str:
    """Return the content of the file at `path`, compressed and as text."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB, the limit")
    return b64encode(zstd.compress(content)).decode()


def _decode_snapshot(file: str, snapshot: str) -> bytes:
    try:
        return zstd.ZstdDecompressor().decompress(b64decode(snapshot), MAX_FILE_BYTES)
    except ValueError, zstd.ZstdError:
        raise InputError(f"the snapshot of {file} is damaged") from None


@lru_cache(maxsize=2)  # The journal's settings and the current ones.
def import_database(xtce_files: Snapshots, table_files: Snapshots) -> MissionDatabase:
    """Import the files. A table overrides XTCE and the earlier tables, key by key."""
    # The collector would scan the growing tree many times, and find no garbage.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return _import_files(xtce_files, table_files)
    finally:
        if was_enabled:
            gc.enable()


def _import_files(xtce_files: Snapshots, table_files: Snapshots) -> MissionDatabase:
    omissions = OmissionLog()
    roots = [parse_xml(_decode_snapshot(file, snapshot), file) for file, snapshot in xtce_files]
    xtce = XtceImporter(roots, omissions)
    channels = xtce.channels
    names = {scalar.parameter.name + scalar.suffix: None for scalar in xtce.scalars.values()}
    scalars = {name: scalar for scalar in xtce.scalars.values() for name in scalar.list_names()}
    for file, snapshot in table_files:
        for key, entry in read_table(_decode_snapshot(file, snapshot), file, omissions).items():
            aliases = scalars[key].list_names() if key in scalars else [key]
            names[aliases[0]] = None
            for name in dict.fromkeys(aliases):
                base = channels.get(name)
                channels[name] = merge_channel_settings(base, entry) if base else entry
    return MissionDatabase(channels, list(names), scalars, xtce.packets, omissions.list_omissions())
