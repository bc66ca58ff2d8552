"""The record of what a database contains and Midwatch does not import."""

from dataclasses import dataclass, field


@dataclass
class Omission:
    file: str
    line: int
    reason: str
    affects_limits: bool  # A limit is not checked, or not as the database specifies.
    channels: list[str] = field(default_factory=list)


class OmissionLog:
    def __init__(self) -> None:
        self._omissions: dict[tuple[str, int, str], Omission] = {}

    def add_omission(
        self, file: str, line: int, reason: str, channel: str = "", *, affects_limits: bool = False
    ) -> None:
        omission = self._omissions.setdefault(
            (file, line, reason), Omission(file, line, reason, affects_limits)
        )
        if channel and channel not in omission.channels[-1:]:
            omission.channels.append(channel)

    def list_omissions(self) -> list[Omission]:
        return [self._omissions[key] for key in sorted(self._omissions)]
