"""The variants that an evaluation compares: each is a name and overrides of the base settings."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import yaml
from pydantic import JsonValue, ValidationError

from midwatch.detectors.registry import DETECTORS, get_detector
from midwatch.engine.errors import InputError
from midwatch.engine.settings.schema import EngineSettings, SourceSettings
from midwatch.engine.settings.values import get_configured_keys, merge_values
from midwatch.engine.times import SECOND, format_duration, parse_duration


@dataclass(frozen=True)
class Variant:
    name: str
    settings: EngineSettings


def build_variants(
    base: EngineSettings,
    detector_specs: Sequence[str],
    layers: Mapping[str, EngineSettings],
    *,
    baseline: bool,
) -> list[Variant]:
    """Return a variant for each of `detector_specs` and `layers`, or `base` if both are empty."""
    variants = {spec.strip(): apply_detector_spec(base, spec) for spec in detector_specs}
    variants |= {
        name: apply_overrides(base, dump_configured(layer), name) for name, layer in layers.items()
    }
    variants = variants or {base.detector: base}
    if baseline and not any(settings.detector == "limits" for settings in variants.values()):
        # Plain limits on every channel, regardless of the groups and thresholds in `base`.
        overrides: dict[str, JsonValue] = {"detector": "limits", "groups": {}, "threshold": {}}
        limits_only = dump_configured(_remove_source_keys(base, overrides)) | overrides
        variants = {"limits": type(base).model_validate(limits_only)} | variants
    return [Variant(name, settings) for name, settings in variants.items()]


def format_settings_yaml(settings: EngineSettings, keys: set[str] | None = None) -> str:
    """Format the configured `keys`, or all, as a settings file with the shortest durations."""

    def shorten_duration(match: re.Match[str]) -> str:
        duration = int(match[1]) * SECOND
        short = format_duration(duration)
        return short if parse_duration(short) == duration else f"{match[1]}s"

    configured = settings.model_dump(
        mode="json", exclude_unset=True, include=keys, exclude={"database": {"snapshots"}}
    )
    text = yaml.safe_dump(configured, sort_keys=False, allow_unicode=True)
    return re.sub(r"(?m)(?<=: )(\d+)\.0{9}s$", shorten_duration, text)


def dump_configured(settings: EngineSettings) -> dict[str, JsonValue]:
    """Return the configured keys, in a form that validates to the same settings."""
    return settings.model_dump(mode="json", exclude_unset=True)


def dump_engine_settings(settings: EngineSettings) -> dict[str, JsonValue]:
    """Return the configured keys that affect detection, without those of the daemon."""
    configured = dump_configured(settings)
    keys = (*EngineSettings.model_fields, "database")
    return {key: configured[key] for key in keys if key in configured}


def _remove_source_keys[SettingsT: EngineSettings](
    settings: SettingsT, keys: Collection[str]
) -> SettingsT:
    """Return `settings` without `keys` in its `sources` entries, so that the top level applies."""
    if not settings.sources:
        return settings
    sources = {
        name: SourceSettings.model_construct(
            **{key: value for key, value in get_configured_keys(entry).items() if key not in keys}
        )
        for name, entry in settings.sources.items()
    }
    return settings.model_copy(update={"sources": sources})


def apply_overrides[SettingsT: EngineSettings](
    base: SettingsT, overrides: Mapping[str, object], origin: str
) -> SettingsT:
    """Merge `overrides` into `base` and validate the result. `origin` prefixes error messages."""
    try:
        return type(base).model_validate(merge_values(dump_configured(base), overrides))
    except ValidationError as error:
        problems = (
            f"{'.'.join(map(str, detail['loc']))}: {detail['msg'].removeprefix('Value error, ')}"
            for detail in error.errors()
        )
        raise InputError(f"{origin}: {'; '.join(problems)}") from None


def apply_detector_spec[SettingsT: EngineSettings](base: SettingsT, spec: str) -> SettingsT:
    """Apply `NAME` or `NAME:KEY=VALUE,...`.

    A key is one of the detector's options, `threshold` for its method, or a dotted settings key.
    """
    origin = f"--detector {spec!r}"
    name, _, pairs = spec.partition(":")
    name = apply_overrides(base, {"detector": name}, origin).detector
    options = list(get_detector(name).OPTIONS.model_fields) if name in DETECTORS else []
    overrides: dict[str, Any] = {"detector": name}
    for pair in filter(str.strip, pairs.split(",")):
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not equals:
            raise InputError(f"{origin}: write {key!r} as KEY=VALUE, and decimals with a point")
        path = ["threshold", "method"] if key == "threshold" else key.split(".")
        if key in options:
            path = ["detectors", name, key]
        elif path[0] not in EngineSettings.model_fields:
            matches = get_close_matches(key, [*options, *EngineSettings.model_fields], n=1)
            hint = f"did you mean {matches[0]}?" if matches else f"{name} takes {options or 'none'}"
            raise InputError(f"{origin}: {key!r} is no option and no settings key; {hint}")
        override: Any = text
        for part in reversed(path):
            override = {part: override}
        overrides = merge_values(overrides, override)
    return apply_overrides(_remove_source_keys(base, ["detector"]), overrides, origin)
