"""The reference settings file and the manual list every key, with the correct defaults."""

import re
from importlib.resources import files
from pathlib import Path

import pytest
from pydantic import BaseModel

from midwatch.daemon.settings.schema import Settings
from midwatch.engine.settings.yaml_loader import get_section_model, parse_settings
from support.xtce import DEMO_DATABASE

REFERENCE = files("midwatch.config").joinpath("midwatch.yaml").read_text()
DOCS = Path(__file__).resolve().parents[3] / "docs"


def parse_text(text, directory=None):
    return parse_settings(Settings, text.encode(), "reference", directory)


def find_declaration(section, key):
    """Return the class name and key of the declaration, which inheriting sections share."""
    return next(
        base.__name__
        for base in reversed(section.__mro__)
        if key in getattr(base, "model_fields", ())
    ), key


def iterate_declarations(section):
    for key, field in section.model_fields.items():
        yield find_declaration(section, key)
        if inner := get_section_model(field.annotation):
            yield from iterate_declarations(inner)


def iterate_configured_values(value):
    if isinstance(value, BaseModel):
        for key in value.model_fields_set:
            yield type(value), key, getattr(value, key)
            yield from iterate_configured_values(getattr(value, key))
    elif isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from iterate_configured_values(inner)


@pytest.fixture(scope="module")
def uncommented(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    DEMO_DATABASE.copy(directory / "mission.xml")
    (directory / "limits.csv").write_text("channel,unit\n")
    return parse_text(re.sub(r"(?m)^( *)# ", r"\1", REFERENCE), directory)


def test_the_shipped_file_equals_the_defaults():
    assert parse_text(REFERENCE).model_dump() == Settings().model_dump()


def test_the_uncommented_file_is_valid_and_sets_every_key(uncommented):
    covered = {
        find_declaration(section, key) for section, key, _ in iterate_configured_values(uncommented)
    }
    assert set(iterate_declarations(Settings)) - covered == set()


def test_values_not_marked_as_examples_are_the_defaults(uncommented):
    examples = {
        key
        for line in REFERENCE.splitlines()
        if "e.g." in line
        for key in re.findall(r"(\w+): ", line.partition("e.g.")[0])
    }
    for section, key, value in iterate_configured_values(uncommented):
        field = section.model_fields[key]
        if key not in examples and not isinstance(value, BaseModel | list | dict):
            default = field.get_default(call_default_factory=True, validated_data={})
            assert (key, value) == (key, default)


def test_the_manual_names_every_key():
    manual = (DOCS / "configuration.md").read_text()
    assert [
        key for _, key in iterate_declarations(Settings) if not re.search(rf"[`.]{key}[`.]", manual)
    ] == []
