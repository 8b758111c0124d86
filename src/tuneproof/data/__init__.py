"""This folder turns files, hub datasets and generators into examples, splits them, and finds near-duplicates."""
