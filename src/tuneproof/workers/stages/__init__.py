"""One module for each kind of stage but training. The runner calls its `run(stage, progress)`."""
