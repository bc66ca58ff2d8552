"""Archive readers. `open_archive` is the entry point."""

from midwatch.backtest.archives.archive import Archive, open_archive
from midwatch.backtest.archives.options import ReadOptions

__all__ = ["Archive", "ReadOptions", "open_archive"]
