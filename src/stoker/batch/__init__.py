"""`stoker run-batch`: runs a file of requests through the API routes, and can resume."""
