"""Translates samples to the numbers and state names that limits and conditions refer to."""

from collections.abc import Iterable, Mapping
from itertools import islice

import numpy as np

from midwatch.detectors.protocol import Floats, Ints
from midwatch.engine.settings.values import normalize_state, parse_state_number
from midwatch.engine.telemetry.channels import Channels
from midwatch.engine.telemetry.encoded_batch import Records
from midwatch.engine.telemetry.samples import Codes

NO_LABEL = -1
NUMERIC_COLUMN = -1
# A state matches another if either field is equal. `number` is NaN if the state has no code.
STATE_DTYPE = np.dtype([("number", np.float64), ("label", np.int64)])


def list_shared_codes(texts: Iterable[str], enumeration: Mapping[int, str]) -> list[str]:
    """Return the codes of each of `texts` that has several: a state holds only one code."""
    codes_by_name: dict[str, list[str]] = {normalize_state(text): [] for text in texts}
    for code, name in enumeration.items():
        codes_by_name.get(normalize_state(name), []).append(str(code))
    return [code for codes in codes_by_name.values() if len(codes) > 1 for code in codes]


class CategoryTable:
    """The state of every category. That of code `k` is `states[offsets[column] + k]`."""

    def __init__(self, channels: Channels) -> None:
        self._channels = channels
        self._labels: dict[str, int] = {}
        self._states_by_column: dict[int, Records] = {}
        self._category_count = 0
        self.offsets: Ints = np.zeros(0, np.int64)  # NUMERIC_COLUMN if it has no categories.
        self.states: Records = np.zeros(0, STATE_DTYPE)

    def encode_states(self, texts: Iterable[str], enumeration: Mapping[int, str]) -> Records:
        """Encode names and numbers. A name in `enumeration` also gets its last code."""
        code_by_name = {normalize_state(name): code for code, name in enumeration.items()}
        states = []
        for text in map(normalize_state, texts):
            number = code_by_name.get(text, parse_state_number(text))
            label = self._labels.setdefault(text, len(self._labels))
            states.append((np.nan if number is None else number, label))
        return np.array(states, STATE_DTYPE)

    def update_table(self) -> None:
        """Add the columns and categories registered since the previous call."""
        channels = self._channels
        if (len(self.offsets), self._category_count) == (len(channels), channels.category_count):
            return
        self._category_count = channels.category_count
        self.offsets = np.full(len(channels), NUMERIC_COLUMN)
        parts, offset = [self.states[:0]], 0
        for column in np.flatnonzero(channels.traits["categorical"]).tolist():
            categories = channels.table.columns[column].categories or {}
            states = self._states_by_column.get(column, parts[0])
            if len(states) < len(categories):
                added = self.encode_states(
                    islice(categories, len(states), None), channels.configured[column].enumeration
                )
                states = self._states_by_column[column] = np.concatenate([states, added])
            parts.append(states)
            self.offsets[column], offset = offset, offset + len(states)
        self.states = np.frombuffer(b"".join(part.tobytes() for part in parts), STATE_DTYPE).copy()

    def decode_samples(self, column: Codes, value: Floats) -> tuple[Floats, Ints]:
        """Return each sample's number and label. A NaN value has neither."""
        number, label = value.copy(), np.full(len(value), NO_LABEL)
        known = np.flatnonzero(~np.isnan(value))
        offset = self.offsets[column[known]]
        categorical, offset = known[offset != NUMERIC_COLUMN], offset[offset != NUMERIC_COLUMN]
        states = self.states[offset + value[categorical].astype(np.int64)]
        number[categorical], label[categorical] = states["number"], states["label"]
        return number, label
