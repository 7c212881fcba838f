"""An HTTP server for one model. Each request is one call to the library, and the scheduler batches them."""
