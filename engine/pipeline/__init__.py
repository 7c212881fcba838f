"""The stages between text and search: turning lines into requests, and writing outcomes back as text."""
