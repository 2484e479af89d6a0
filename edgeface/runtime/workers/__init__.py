"""Worker processes, each of which runs the pipeline on one source, and the pools that manage them."""
