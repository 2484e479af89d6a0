"""Locating and blurring the faces of everyone but a candidate, for excerpts and annotated copies."""
