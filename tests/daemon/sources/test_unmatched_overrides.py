from midwatch.daemon.sources.coverage_monitor import describe_unmatched_overrides
from midwatch.engine.settings.schema import EngineSettings


def test_an_override_that_matches_no_source_or_none_of_its_channels_is_described():
    override = {"channels": {"volts": {"limits": {"high": 1}}}}
    settings = EngineSettings(sources=dict.fromkeys(["K7", "K8", "k9"], override))
    assert describe_unmatched_overrides(settings, {"K7": ["volts"], "K8": ["Volts"]}) == (
        "sources.K8: settings match no channel received so far: 'volts' (nearest: 'Volts'); "
        "sources.k9 matches no source received so far"
    )
