"""A stage is a recipe in a folder that is named by its fingerprint. Its receipt says that it is finished."""
