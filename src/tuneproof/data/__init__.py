"""This folder turns files, hub datasets and generators into examples, and splits them."""
