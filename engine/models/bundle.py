"""A bundle: the output of one fit, activated atomically and stored without pickle."""

from typing import Any

import msgspec

from midwatch.detectors.protocol import Arrays
from midwatch.detectors.thresholds.estimation import Threshold
from midwatch.engine.storage.envelope import pack, unpack
from midwatch.engine.telemetry.channels import Column
from midwatch.engine.times import Timestamp

_KIND = "model bundle"


class GroupInfo(msgspec.Struct, frozen=True):
    detector: str
    channels: list[str]
    stride: int  # The group's model reads every `stride`-th row of the grid.


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    model_id: str
    source: str
    data_start: Timestamp
    data_end: Timestamp
    step: int
    selection: str  # The detector that `auto` selected and the reason, or empty.
    promoted: bool
    verdict: str  # The reason for `promoted`.
    groups: list[GroupInfo]
    thresholds: dict[str, Threshold]


class FittedGroup(msgspec.Struct, frozen=True):
    columns: list[int]
    kinds: list[int]
    monitored: list[bool]
    options: str  # JSON of the options used for the fit.
    arrays: Arrays


class Bundle(msgspec.Struct, frozen=True):
    manifest: Manifest
    columns: list[Column]  # The source's columns, which define column indices and category codes.
    fitted_groups: list[FittedGroup]  # In the order of `manifest.groups`.

    def to_bytes(self) -> bytes:
        return pack(_KIND, self)

    @staticmethod
    def from_bytes(data: bytes) -> Bundle:
        return unpack(_KIND, data, Bundle)


class FitFailure(msgspec.Struct, frozen=True):
    model_id: str
    reason: str


class _ManifestOnly(msgspec.Struct):
    """A bundle whose arrays are left undecoded."""

    manifest: Manifest
    columns: list[Column]
    fitted_groups: list[Any]


def read_manifest(data: bytes) -> Manifest:
    return unpack(_KIND, data, _ManifestOnly).manifest
