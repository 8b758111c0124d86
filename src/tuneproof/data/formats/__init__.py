"""Holds a reader for each kind of source. Each gives a `Table`, whatever its columns mean."""
