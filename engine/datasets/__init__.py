"""Users' parallel corpora, glossaries and hotword lists."""
