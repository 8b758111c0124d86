"""Turns files, hub datasets and generators into examples, and splits them."""
