"""Message types, and their delivery over ZeroMQ."""
