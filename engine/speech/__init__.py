"""From recordings to requests for Whisper, and from outcomes back to timed text."""
