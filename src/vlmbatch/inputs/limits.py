"""What one row of a manifest may hold. Past a limit, that row is a `too_large` error."""

LINE_BYTES = 64 * 2**20  # room for a large photo as a data: URL
JSON_DEPTH = 100
COLUMNS = 2_000
CELL_LINES = 100_000  # of one quoted CSV cell
MEMBER_BYTES = 2**30  # of one media file in a tar shard
