"""`novelty` in plain Python, as docs/detection.md describes it: the reference for the kernels.

It covers numeric channels that have a value in every row, with no gaps, counters or commands. It
keeps whole sample lists where the kernels keep ring buffers, and searches exhaustively.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from midwatch.detectors.novelty.parameters import Parameters

MINUTE = 60 * 10**9
BLOCK = 360 * MINUTE
RAW_SIGNALS = {"point", "roughness"}
# The period signal has tests of its own, and is switched off for the comparison.
SIGNALS = ("point", "roughness", 4, 16, 64, "noise", "stillness")
CONSTANTS = Parameters()._replace(weights=(*Parameters().weights[: len(SIGNALS)], 0.0, 0.0))


@dataclass
class Clock:
    step: int
    block_rows: int = 0
    total_rows: int = 0
    block_count: int = 0

    def is_complete(self):
        is_full = self.block_rows >= 64 and self.block_rows * self.step >= BLOCK
        return self.block_rows >= 8 and (is_full or 16 * self.block_rows >= self.total_rows)

    def count_row(self):
        self.block_rows, self.total_rows = self.block_rows + 1, self.total_rows + 1

    def start_block(self):
        length = max(self.block_rows * self.step / BLOCK, min(self.block_rows / 64, 1))
        self.block_rows, self.block_count = 0, self.block_count + 1
        return length


def get_rate(decay, length, count):
    return max(1 - math.exp(-decay * length), 1 / count)


class Exemplars:
    def __init__(self):
        self.features, self.penalties = np.zeros((0, 5)), np.zeros(0)
        self.matched_blocks, self.match_counts = np.zeros(0), np.zeros(0)
        self.candidate = None  # Its distance, its distance with penalties, and its features.

    def measure_distance(self, window, block):
        if not len(self.features):
            self.candidate = (1, 0, window)
            self.insert_candidate(block)
            return 0
        distances = np.linalg.norm(self.features - window, axis=1)
        nearest, score = distances.argmin(), (distances + self.penalties).min()
        if distances[nearest] > (self.candidate[0] if self.candidate else 0):
            self.candidate = (distances[nearest], score, window)
        if 0 < block - self.matched_blocks[nearest] <= 6 and self.match_counts[nearest] < 4:
            self.penalties[nearest] *= 1 - 1 / (4 - self.match_counts[nearest])
            self.match_counts[nearest] += 1
        self.matched_blocks[nearest] = block
        return score

    def insert_candidate(self, block):
        if not self.candidate:
            return
        (_, score, window), self.candidate, slot = self.candidate, None, len(self.features)
        if slot == 64:
            distances = np.linalg.norm(self.features[:, None] - self.features, axis=2)
            spacing = np.sort(distances, axis=1)[:, 1]
            slot = (spacing / (1 + ((block - self.matched_blocks) / 60) ** 2)).argmin()

        def assign_slot(array, value):
            return np.concatenate([array[:slot], [value], array[slot + 1 :]])

        self.features = assign_slot(self.features, window)
        self.penalties = assign_slot(self.penalties, CONSTANTS.exemplar_penalty * score)
        self.matched_blocks = assign_slot(self.matched_blocks, block)
        self.match_counts = assign_slot(self.match_counts, 0)


@dataclass
class Scale:
    mean: float = 0
    excess: float = 0
    peaks: list = field(default_factory=lambda: [0] * 6)
    count: int = 0

    def learn_peak(self, peak, length, floor, cap):
        self.peaks.append(peak)
        self.count += 1
        peak = min(peak, cap * (self.mean + floor)) if self.count > 8 else peak
        self.mean += (peak - self.mean) * get_rate(CONSTANTS.mean_decay, length, self.count)
        decayed = self.excess * (1 - get_rate(CONSTANTS.excess_decay, length, self.count))
        self.excess = max(decayed, peak - self.mean)

    def get_offset_and_unit(self, floor):
        repeated = sorted(self.peaks[-6:])[-2]
        excess = max(self.excess, repeated - self.mean)
        unit = CONSTANTS.excess_factor * excess + CONSTANTS.mean_factor * self.mean + floor
        offset = max(CONSTANTS.offset_factor * self.mean, repeated)
        return offset, unit if self.count >= 4 else math.inf


class Channel:
    """Valid until its first alarm, after which blocks end early and windows restart."""

    def __init__(self, step):
        self.clock, self.samples, self.filtered, self.roughness = Clock(step), [], [], []
        self.exemplars, self.scales = defaultdict(Exemplars), defaultdict(Scale)
        self.signals, self.peaks, self.terms, self.amplitudes = {}, {}, {}, [0] * 6
        self.low = self.high = self.amplitude = self.burst_amplitude = self.quantum = 0
        self.score_peak = self.mean_peak = 0
        self.trust = self.score = self.insertion_interval = self.samples_since_insertion = 0

    def add_sample(self, value, source):
        clock = self.clock
        if clock.is_complete():
            self.finish_block()
        clock.count_row()
        self.samples_since_insertion += 1
        if self.samples_since_insertion >= max(self.insertion_interval, 2):
            self.samples_since_insertion = 0
            for exemplars in self.exemplars.values():
                exemplars.insert_candidate(clock.block_count)
        self.measure_signals(value)
        parts = {}
        for name, signal in self.signals.items():
            self.peaks[name] = max(self.peaks.get(name, 0), signal)
            offset, unit = self.terms.get(name, (0, math.inf))
            weight = CONSTANTS.weights[SIGNALS.index(name)] * (self.trust > 0)
            parts[name] = weight * max(signal - offset, 0) / unit / source.routine_levels[name]
            source.signal_peaks[name] = max(source.signal_peaks[name], parts[name])
        held = min(self.score, 1.5 * source.alarm_level) * 7 / 8
        score = self.trust * sum(part**4 for part in parts.values()) ** 0.25
        self.score, self.score_peak = max(held, score), max(self.score_peak, score)

    def measure_signals(self, value):
        samples, signals, block = self.samples, self.signals, self.clock.block_count
        samples.append(value)
        difference = value - samples[-2] if len(samples) > 1 else 0
        point = [value, difference / 2, 0, 0, 0]
        signals["point"] = self.exemplars["point"].measure_distance(point, block)
        unchanged = next((age for age, old in enumerate(reversed(samples)) if old != value), 0)
        margin = 0.02 * self.amplitude
        is_idle = not self.low + margin < value < self.high - margin
        signals["stillness"] = math.sqrt(max(unchanged - 1, 0)) * (0.3 if is_idle else 1)
        if len(samples) < 3:
            return
        self.filtered.append(median(samples[-5:] if len(samples) >= 5 else samples[-3:]))
        self.roughness.append(abs(value - 2 * samples[-2] + samples[-3]))
        count = len(self.filtered)
        for size in (4, 16, 64):
            if count >= size and count % (size // 4) == 0:
                window = np.array(self.filtered[-size:])
                motion = np.abs(np.diff(self.filtered[-size - 1 :])).sum() / size
                features = [window.mean(), window.std(), min(window) / 2, max(window) / 2]
                signals[size] = self.exemplars[size].measure_distance(
                    [*features, 1.5 * motion], block
                )
        if count >= 4:
            signals["roughness"] = np.mean(self.roughness[-4:])
        if count >= 16 and count % 4 == 0:
            signals["noise"] = np.reshape(self.roughness[-16:], (4, 4)).mean(axis=1).min()

    def finish_block(self):
        clock, values = self.clock, self.samples[-self.clock.block_rows :]
        differences = np.abs(np.diff(self.samples[-clock.block_rows - 1 :]))
        self.insertion_interval, length = clock.block_rows // 4, clock.start_block()
        rate = get_rate(CONSTANTS.mean_decay, length, clock.block_count)
        self.amplitudes.append(amplitude := max(values) - min(values))
        third_highest = sorted(self.amplitudes[-6:])[-3]
        self.burst_amplitude = max(self.burst_amplitude * (1 - rate), third_highest)
        amplitude = min(amplitude, 4 * self.amplitude) if clock.block_count > 8 else amplitude
        self.amplitude += (amplitude - self.amplitude) * rate
        quantum = min(differences[differences > 0].min(), 4 * self.quantum or math.inf)
        self.quantum += (quantum - self.quantum) * rate
        narrowing = 1 if clock.block_count == 1 else 0.1
        self.low = min(self.low + narrowing * (min(values) - self.low), *values)
        self.high = max(self.high + narrowing * (max(values) - self.high), *values)
        age = (clock.total_rows - 1) * clock.step
        if clock.total_rows >= 128 and age >= 100 * MINUTE:
            warmup_factor = max(CONSTANTS.half_trust_samples / clock.total_rows, 720 * MINUTE / age)
            peak = min(self.score_peak * (1 + CONSTANTS.channel_factor * self.mean_peak), 1)
            self.mean_peak += (peak - self.mean_peak) * rate
            self.trust = 1 / (1 + warmup_factor) / (1 + CONSTANTS.channel_factor * self.mean_peak)
        extent = max(self.amplitude, self.burst_amplitude) + 4 * self.quantum
        for name, peak in self.peaks.items():
            floor = 7 if name == "stillness" else CONSTANTS.extent_factor * extent
            is_glitch = name in RAW_SIGNALS and self.peaks.get(4, -1) < self.peaks["point"] / 2
            cap = CONSTANTS.glitch_peak_cap if is_glitch else CONSTANTS.peak_cap
            cap = cap if self.trust else math.inf
            self.scales[name].learn_peak(peak, length, floor, cap)
            self.terms[name] = self.scales[name].get_offset_and_unit(floor)
        self.peaks, self.score_peak = {}, 0


class Source:
    def __init__(self, step, width):
        self.clock, self.channels = Clock(step), [Channel(step) for _ in range(width)]
        self.routine_levels, self.signal_peaks = dict.fromkeys(SIGNALS, 1), defaultdict(float)
        self.alarm_level, self.peaks, self.mean_peaks = 1, np.zeros(3), np.zeros(2)

    def score_row(self, values):
        if self.clock.is_complete():
            self.finish_block()
        self.clock.count_row()
        if self.clock.total_rows <= 3:  # These only set the origin.
            return 0
        for channel, value in zip(self.channels, values, strict=True):
            channel.add_sample(value, self)
        lead, *others = sorted((channel.score for channel in self.channels), reverse=True)
        agreement = math.hypot(*others[:5])
        weight = CONSTANTS.agreement_weight / (1 + CONSTANTS.agreement_factor * self.mean_peaks[1])
        total = math.hypot(lead / self.alarm_level, weight * agreement)
        self.peaks = np.maximum(self.peaks, [lead, agreement, total])
        return total

    def finish_block(self):
        length = self.clock.start_block()
        rate = get_rate(CONSTANTS.mean_decay, length, self.clock.block_count)
        self.mean_peaks += (np.minimum(self.peaks[:2], 1) - self.mean_peaks) * rate
        self.alarm_level = 1 + CONSTANTS.lead_factor * self.mean_peaks[0]
        leading_peak = max(self.signal_peaks.values(), default=0) / 2
        leading = {name for name, peak in self.signal_peaks.items() if peak >= leading_peak}
        step = CONSTANTS.routine_step * (self.peaks[2] < 3)
        step = CONSTANTS.glitch_step if leading <= RAW_SIGNALS else step
        for name, level in self.routine_levels.items():
            is_raised = self.peaks[2] > CONSTANTS.routine_margin and name in leading
            self.routine_levels[name] = max(level * math.exp(step * is_raised - 1e-4 * length), 1)
        self.peaks, self.signal_peaks = np.zeros(3), defaultdict(float)


def score_naively(values, step):
    source = Source(step, values.shape[1])
    return np.array([source.score_row(row) for row in values.tolist()])
