"""Where a stage runs: backends, locked environments, images, devices and models."""
