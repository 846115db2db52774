"""The limits on one document. A document past any of them fails its own row."""

MAX_FILE_BYTES = 256 * 2**20
MAX_UNPACKED_BYTES = 512 * 2**20
MAX_TEXT_CHARACTERS = 16 * 2**20
MAX_PAGES = 3000
MAX_CPU_SECONDS = 120
MAX_WAIT_SECONDS = 1200  # For a parser that hangs without computing. A busy machine must not reach it.
MAX_MEMORY_BYTES = 4 * 2**30
