"""Helpers, fixtures and fakes that several test modules and the benchmarks use. This package has no tests."""
