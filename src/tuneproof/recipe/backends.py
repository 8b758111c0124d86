"""`python -m tuneproof.recipe.backends` prints what each backend supports."""

from tuneproof.planning.placement.refusals import support_table

if __name__ == "__main__":
    print(support_table(), end="")
