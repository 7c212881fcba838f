"""Language codes and tags, writing systems, and word boundaries."""
