"""How often a request hears from the engine. Waking its thread and sending a chunk take time from making tokens."""

CHUNK_SECONDS = 0.025
SECONDS_PER_REQUEST, MOST_SECONDS = 0.006, 0.4  # A busy server waits longer, so its rate of chunks stays level.


def chunk_seconds(open_requests: int) -> float:
    return max(CHUNK_SECONDS, min(SECONDS_PER_REQUEST * open_requests, MOST_SECONDS))
