"""Models on disk and on the hub: finding them, reading them into networks, and writing them."""
