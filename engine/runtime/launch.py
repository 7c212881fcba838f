"""Whether this process is one of several that a launcher such as `torchrun` started."""

import os

_VARIABLES = ("WORLD_SIZE", "RANK", "MASTER_ADDR", "MASTER_PORT")


def get_world_size() -> int:
    """A cluster's shell may hold some of the variables by itself. Only all of them together describe a job."""
    size, rank, *rendezvous = (os.environ.get(name, "") for name in _VARIABLES)
    return max(int(size), 1) if size.isdecimal() and rank.isdecimal() and all(rendezvous) else 1


def get_rank() -> int:
    return int(os.environ["RANK"]) if get_world_size() > 1 else 0
