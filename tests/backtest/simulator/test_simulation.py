from dataclasses import replace

import numpy as np
import pytest

from midwatch.backtest.simulator import FAULT_KINDS, Fault, Mission, Simulation, orbit
from midwatch.backtest.simulator.faults import PERSISTENT_KINDS
from midwatch.engine.errors import InputError
from midwatch.engine.telemetry.samples import NO_CATEGORY, Samples
from midwatch.engine.times import DAY, HOUR, MINUTE


def run_simulation(mission):
    simulation = Simulation(mission)
    times, tables = zip(*simulation.generate_tables(), strict=True)
    columns = dict(zip(simulation.names, np.vstack(tables).T, strict=True))
    return simulation, np.concatenate(times), columns


def test_simulation_is_determined_by_seed():
    mission = Mission(days=20, faults_per_month=10)
    first, repeated, other = (run_simulation(replace(mission, seed=seed)) for seed in (1, 1, 2))
    assert first[0].faults == repeated[0].faults != other[0].faults
    assert np.array_equal(first[2]["bus_volts"], repeated[2]["bus_volts"])
    assert not np.array_equal(first[2]["bus_volts"], other[2]["bus_volts"])


@pytest.mark.parametrize("passes", [False, True])
@pytest.mark.parametrize("kind", FAULT_KINDS)
def test_fault_changes_only_its_channel_within_its_label(kind, passes):
    mission = Mission(days=10, clean_days=2, faults_per_month=3.75, fault_kinds=(kind,))
    mission = replace(mission, passes=passes)
    simulation, time, faulty = run_simulation(mission)
    _, _, nominal = run_simulation(replace(mission, faults_per_month=0))
    (fault,) = simulation.faults
    assert fault.start in time
    assert fault.end in time
    assert fault.start >= mission.start + 2 * DAY
    changed = {name: time[faulty[name] != nominal[name]] for name in simulation.names}
    assert [name for name, times in changed.items() if len(times)] == [fault.channel]
    assert fault.start <= changed[fault.channel][0] <= fault.end
    assert (changed[fault.channel][-1] > fault.end) == (kind in PERSISTENT_KINDS)


def test_relation_fault_stays_in_range_but_decorrelates_channels():
    start = Mission.start + 5 * DAY
    fault = Fault("relation", "wheel_amps", start, start + 6 * HOUR)
    _, time, columns = run_simulation(Mission(days=6, faults_per_month=0, scripted_faults=(fault,)))
    before, during = time < start, (time >= start) & (time <= fault.end)
    amps, rpm = columns["wheel_amps"], columns["wheel_rpm"]
    assert amps[before].min() - 0.01 < amps[during].min()
    assert amps[during].max() < amps[before].max() + 0.01
    assert np.corrcoef(amps[before], rpm[before])[0, 1] > 0.99
    assert np.corrcoef(amps[during], rpm[during])[0, 1] < 0.9


def test_eclipses_follow_the_seasons_and_the_array_ages():
    _, time, columns = run_simulation(Mission(days=730, step=17 * MINUTE, faults_per_month=0))
    day, amps = (time - time[0]) // DAY, columns["array_amps"]
    eclipse_fractions = [np.mean(amps[day // 20 == period] < 1) for period in range(36)]
    assert 0.2 < min(eclipse_fractions) < max(eclipse_fractions) - 0.05 < 0.35
    assert 0.96 < amps[day >= 365].mean() / amps[day < 365].mean() < 0.99
    assert np.count_nonzero(np.diff(columns["frame_count"]) < 0) > 200


def test_closed_form_temperature_matches_numerical_integration():
    phase, sunlit_fraction, lag = np.arange(0, 1, 1e-4), 0.63, 0.2
    temperature, expected = 0.0, []
    for is_sunlit in np.tile(phase < sunlit_fraction, 5):
        expected.append(temperature)
        temperature += (is_sunlit - temperature) * 1e-4 / lag
    assert orbit.compute_lagged_sunlight(phase, sunlit_fraction, lag) == pytest.approx(
        expected[-10_000:], abs=1e-3
    )


def test_passes_are_short_and_occur_several_times_a_day():
    _, time, _ = run_simulation(Mission(days=10, passes=True))
    passes = np.split(time, np.flatnonzero(np.diff(time) > MINUTE) + 1)
    assert 40 < len(passes) < 80
    assert max(map(len, passes)) <= 12


def test_manoeuvre_intervals_match_mode_channel():
    simulation, time, _ = run_simulation(
        Mission(days=30, faults_per_month=0, manoeuvres_per_month=3)
    )
    samples = Samples.from_blocks(list(simulation.generate_blocks()))
    assert np.array_equal(
        samples.category != NO_CATEGORY, samples.channel == samples.names.index("mode")
    )
    manoeuvre_times = samples.time[samples.category == samples.categories.index("MANOEUVRE")]
    listed = [time[(time >= start) & (time <= end)] for start, end in simulation.manoeuvres]
    assert len(listed) == 3
    assert np.array_equal(manoeuvre_times, np.concatenate(listed))


def test_wide_mission_yields_all_rows_in_bounded_blocks():
    mission = Mission(channels=503, days=1)
    blocks = list(Simulation(mission).generate_blocks())
    assert max(map(len, blocks)) <= 250_000 < sum(map(len, blocks)) == 503 * 1440
    assert len(set(blocks[0].names)) == 503


@pytest.mark.parametrize(
    "parameters",
    [{"channels": 3}, {"days": 0}, {"days": float("nan")}, {"seed": -1}, {"fault_kinds": ("x",)}],
)
def test_invalid_mission_is_rejected(parameters):
    with pytest.raises(InputError, match=next(iter(parameters)).replace("_", " ")):
        Mission(**parameters)
