"""Steps of sessions: their state, and running several of them as one batch."""
