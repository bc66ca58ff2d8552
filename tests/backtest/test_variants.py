import pytest

from midwatch.backtest.variants import build_variants
from midwatch.engine.settings.schema import EngineSettings

SOURCE_ENTRY = {
    "detector": "isolation-forest",
    "threshold": {"scale": 3},
    "groups": {"thermal": {"channels": ["temp_*"], "detector": "zscore"}},
    "group_within": "1h",
}


@pytest.mark.parametrize(
    ("name", "expected_scale", "expected_groups"), [("limits", 1, []), ("novelty", 3, ["thermal"])]
)
def test_a_row_runs_its_detector_on_a_source_that_configures_another(
    name, expected_scale, expected_groups
):
    base = EngineSettings.model_validate({"sources": {"K*": SOURCE_ENTRY}})
    variants = {row.name: row for row in build_variants(base, ["novelty"], {}, baseline=True)}
    settings = variants[name].settings.select_source("K7")
    assert (settings.detector, settings.threshold.scale) == (name, expected_scale)
    assert list(settings.groups) == expected_groups
    assert settings.group_within == base.select_source("K7").group_within
