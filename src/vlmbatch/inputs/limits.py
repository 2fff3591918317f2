"""What an input may hold. A row past a limit is a `too_large` error, and a file past one is refused."""

LINE_BYTES = 64 * 2**20  # room for a large photo as a data: URL
JSON_DEPTH = 100
JSON_COLUMNS = 2_000
TABLE_COLUMNS = 10_000  # with a name, in CSV, Parquet or a sheet
CELL_LINES = 100_000  # of one quoted CSV cell
MEMBER_BYTES = 2**30  # of one media file in a tar shard
WORKBOOK_BYTES = 2 * 2**30  # of an .xlsx file, unpacked
TEXT_FILE_BYTES = 16 * 2**20  # of a file of labels, questions or settings, which is read whole
LIST_ITEMS = 100_000
