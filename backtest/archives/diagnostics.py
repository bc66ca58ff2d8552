"""Collects the readers' messages for the user: assumptions made and rows rejected."""

from collections import Counter

from midwatch.engine.errors import InputError

_MAX_NOTES_PER_KIND = 5


def quote_text(text: object) -> str:
    """Return a cell or a name quoted, escaped and truncated to 60 characters."""
    full_text = str(text)
    return repr(full_text if len(full_text) <= 60 else full_text[:57] + "...")


class Diagnostics:
    def __init__(self, skip_bad_rows: bool = False) -> None:
        self._skip_bad_rows = skip_bad_rows
        self._notes: dict[str, dict[str, None]] = {}
        self._skipped: Counter[str] = Counter()
        self._first_skipped: dict[str, str] = {}

    def add_note(self, kind: str, text: str) -> None:
        self._notes.setdefault(kind, {})[text] = None

    def report_bad_rows(
        self, location: str, row: int, problem: str, count: int = 1, advice: str | None = None
    ) -> None:
        """Raise InputError for the first of `count` bad rows, or count them if skipping is on.

        `advice` names an option that reads the rows, and replaces the advice to skip them.
        """
        if advice:
            problem = f"{problem}. {advice}"
        if not self._skip_bad_rows:
            default_advice = "" if advice else ". Correct it, or pass --skip-bad-rows"
            raise InputError(f"{location}, row {row}: {problem}{default_advice}")
        self._skipped[location] += count
        self._first_skipped.setdefault(location, f"row {row}: {problem}")

    def format_lines(self) -> list[str]:
        skipped = [
            f"{location}: skipped {count:,} bad rows, such as {self._first_skipped[location]}"
            for location, count in self._skipped.items()
        ]
        lines = []
        for notes in (*map(list, self._notes.values()), skipped):
            lines += notes[:_MAX_NOTES_PER_KIND]
            if len(notes) > _MAX_NOTES_PER_KIND:
                lines[-1] += f" (and {len(notes) - _MAX_NOTES_PER_KIND:,} more like this)"
        return lines
