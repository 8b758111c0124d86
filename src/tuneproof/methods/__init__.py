"""Each module here declares one training method, without importing torch. spec.py says how."""
