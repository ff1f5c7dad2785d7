"""How much a schema file may hold: far more than real use, and little enough to refuse quickly."""

MAX_BYTES: int = 8 * 2**20
MAX_DEPTH = 100
MAX_VALUES = 1_000_000
