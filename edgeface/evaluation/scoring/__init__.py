"""Scoring of search results against ground truth, and error-rate reports."""
