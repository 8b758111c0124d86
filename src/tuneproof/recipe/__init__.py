"""The first release documented two `python -m` commands at this address, so they stay here. Nothing imports them."""
