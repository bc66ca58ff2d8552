"""Size limits for archives. Input that exceeds one is rejected."""

MAX_COLUMNS = 20_000
MAX_LINE_LENGTH = 4_000_000
MAX_CELL_LENGTH = 1_000
MAX_PREAMBLE_ROWS = 2_000
MAX_SHEET_PREAMBLE_ROWS = 200
MAX_FILES = 200_000
MAX_SOURCES = 10_000
MAX_CHANNELS = 100_000  # Per source.
MAX_CATEGORIES = 100_000  # Per source.
MAX_LABEL_ROWS = 1_000_000

# A file may unpack to the greater of `MAX_UNPACKED_BYTES` and `MAX_EXPANSION` times its own size.
MAX_UNPACKED_BYTES = 256 * 2**20
MAX_EXPANSION = 250
# Parquet can encode a billion equal cells in a few bytes. The greater limit applies.
MAX_PARQUET_CELLS = 50_000_000
MAX_PARQUET_CELLS_PER_BYTE = 2_000
# Sheets and pickles are loaded into memory entirely.
MAX_SHEET_CELLS = 20_000_000
MAX_PICKLE_BYTES = 2 * 2**30
