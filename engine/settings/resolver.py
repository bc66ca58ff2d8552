"""Resolves a channel's settings from layers of entries."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import cached_property, lru_cache, reduce

from midwatch.engine.settings.channel_schema import ChannelSettings, merge_channel_settings
from midwatch.engine.settings.expressions import parse_expression
from midwatch.engine.settings.patterns import PatternIndex, is_pattern

type ChannelEntries = Mapping[str, ChannelSettings]

_DEFAULT_CHANNEL_SETTINGS = ChannelSettings.model_construct()


class ImportedLayer:
    """What every source needs to know of a mission database, which is slow to scan.

    Instances are equal if they have the same `entries` object, which must not be modified.
    """

    def __init__(self, entries: ChannelEntries) -> None:
        self.entries = entries

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImportedLayer) and other.entries is self.entries

    def __hash__(self) -> int:
        return id(self.entries)

    @cached_property
    def has_checks(self) -> bool:
        return any(entry.has_checks for entry in self.entries.values())

    @cached_property
    def context_channels(self) -> list[str]:
        # A database gives one entry several names.
        return _list_context_channels({id(item): item for item in self.entries.values()}.values())

    @cached_property
    def derived_names(self) -> list[str]:
        return [name for name, entry in self.entries.items() if entry.derived]


_NO_IMPORTS = ImportedLayer({})


@lru_cache(maxsize=2)  # The outgoing and the incoming settings of a reload.
def _intern_layer(layer: ImportedLayer) -> ImportedLayer:
    return layer


def _list_context_channels(entries: Iterable[ChannelSettings]) -> list[str]:
    return list(dict.fromkeys(name for entry in entries for name in entry.list_context_channels()))


class ChannelResolver:
    """Call with a channel name to get its merged settings.

    `imported` is the lowest layer, and has only exact names. Each of `layers` overrides the
    previous ones. Within a layer, later patterns override earlier ones, and the exact name
    overrides every pattern.
    """

    def __init__(self, imported: ChannelEntries, layers: Sequence[ChannelEntries]) -> None:
        self._imported = imported
        self.imported_layer = _intern_layer(ImportedLayer(imported)) if imported else _NO_IMPORTS
        self._layers = [(entries, PatternIndex(entries)) for entries in layers if entries]

    def __call__(self, name: str) -> ChannelSettings:
        entries = [self._imported[name]] if name in self._imported else []
        entries += [layer[key] for layer, index in self._layers for key in index.find_matches(name)]
        return reduce(merge_channel_settings, entries) if entries else _DEFAULT_CHANNEL_SETTINGS

    def has_exact_entry(self, name: str) -> bool:
        return name in self._imported or any(name in layer for layer, _ in self._layers)

    def has_exact_checks(self, name: str) -> bool:
        """Return True if an entry that is not a pattern configures a check for `name`."""
        layers = [self._imported, *(layer for layer, _ in self._layers)]
        return any(name in layer and layer[name].has_checks for layer in layers)

    def list_entries(self) -> list[tuple[str, ChannelSettings]]:
        """Return the unmerged entries of all layers, lowest first."""
        layers = [self._imported, *(layer for layer, _ in self._layers)]
        return [item for layer in layers for item in layer.items()]

    def list_configured_entries(self) -> list[tuple[str, ChannelSettings]]:
        """Like `list_entries`, without the imported layer."""
        return [item for layer, _ in self._layers for item in layer.items()]

    def list_context_channels(self) -> list[str]:
        """Return the channels whose values select the limits of any entry."""
        names = _list_context_channels(entry for _, entry in self.list_configured_entries())
        return list(dict.fromkeys([*self.imported_layer.context_channels, *names]))

    def get_derived_expressions(self) -> dict[str, str]:
        """Return the expression of each derived channel, by name."""
        configured = (key for key, entry in self.list_configured_entries() if entry.derived)
        names = dict.fromkeys([*self.imported_layer.derived_names, *configured])
        return {name: expression for name in names if (expression := self(name).derived)}

    def find_unmatched_names(self, names: Collection[str]) -> list[str]:
        """Return the keys that configure a check, and the inputs of checks, that match no name.

        Imported keys are omitted: a database describes more channels than a source sends.
        """
        entries = [self._imported[name] for name in names if name in self._imported]
        unmatched = []
        for layer, index in self._layers:
            matched = {key for name in names for key in index.find_matches(name)}
            entries += layer.values()
            unmatched += [
                key
                for key, entry in layer.items()
                if key not in matched and (entry.has_checks or entry.limits or entry.stale_after)
            ]
        for entry in entries:
            inputs = entry.list_context_channels()
            inputs += parse_expression(entry.derived).inputs if entry.derived else ()
            unmatched += [name for name in inputs if name not in names]
        return list(dict.fromkeys(unmatched))


def find_nearest_name(key: str, names: Iterable[str]) -> str | None:
    """Return the name most similar to `key`, ignoring case. Linear in the number of names."""
    by_folded = {name.casefold(): name for name in names}
    folded = (key.replace("*", "") if is_pattern(key) else key).casefold()
    if folded in by_folded:
        return by_folded[folded]
    nearest = get_close_matches(folded, by_folded, n=1) or [
        name for name in by_folded if folded and folded in name
    ]
    return by_folded[min(nearest, key=len)] if nearest else None
