"""The limits of the wire protocol."""

MAX_LINE_BYTES = 1 << 20  # Bounds the daemon's receive buffer for each connection.
MAX_NESTING_DEPTH = 32  # Bounds the recursion over nested metrics and configs.
MAX_NAME_LENGTH = 256  # In characters. Names are repeated in every record.
MAX_INTEGER = 2**53  # Larger integers lose precision in JSON readers that use doubles.
MAX_NAME_COUNT = 4096  # Bounds the memory use if a trainer generates metric or config names.
MAX_UNIX_SECONDS = 32503680000  # The start of the year 3000.
MAX_DEFERRED_LINE_BYTES = 3500  # A socket buffer holds the lines of one second at this size.
MAX_PACKED_LINE_BYTES = 7000  # Large packed lines are usually sent half as often.
# The kernel batches RSS updates per CPU, so `ru_maxrss` and VmHWM of the same peak differ slightly.
RSS_TOLERANCE = 1.02
