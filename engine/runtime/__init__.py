"""Continuous batching: the scheduler, the worker pool, the KV cache manager and the step runners."""
