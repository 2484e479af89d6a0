"""Delivery of events to the gallery, subscribers and the caller."""
