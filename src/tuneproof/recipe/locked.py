"""`python -m tuneproof.recipe.locked LOCK...` makes the virtual environments of these locks."""

import sys

from tuneproof.runtime.locks import create

if __name__ == "__main__":
    for name in sys.argv[1:]:
        create(name, print)
