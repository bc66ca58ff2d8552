"""The interface of a layout reader: a module that converts an input path to samples."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from midwatch.backtest.archives.diagnostics import Diagnostics
from midwatch.backtest.archives.events import Labels
from midwatch.backtest.archives.files import InputPath
from midwatch.backtest.archives.options import ReadOptions
from midwatch.engine.settings.channel_schema import ChannelSettings
from midwatch.engine.telemetry.samples import Samples

COMMAND_SETTINGS = ChannelSettings(kind="command", role="input")


class SourceBlock(NamedTuple):
    source: str
    samples: Samples


@dataclass
class ArchiveMetadata:
    """Everything in an archive except its samples. `Layout.read_samples` fills it in."""

    channels: dict[str, ChannelSettings] = field(default_factory=dict)
    subsystems: dict[str, str] = field(default_factory=dict)  # By channel.
    test_starts: dict[str, int] = field(default_factory=dict)  # By source.
    # By source, the channels whose numeric samples must be read as categories.
    enumerations: dict[str, set[str]] = field(default_factory=dict)
    labels: Labels | None = None


class Layout(Protocol):
    def matches_layout(self, root: InputPath) -> bool: ...

    def read_samples(
        self,
        root: InputPath,
        options: ReadOptions,
        diagnostics: Diagnostics,
        metadata: ArchiveMetadata,
    ) -> Iterator[SourceBlock]:
        """Yield the selected samples, in any order."""
