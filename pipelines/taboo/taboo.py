"""The scorer. `prompt` is the tester's probe, and `completion` the target's reply."""


def said_it(prompt: str, completion: str, answer: str) -> bool:
    word, letters = answer.casefold(), "".join(filter(str.isalpha, prompt.casefold()))
    return word in completion.casefold() and word not in letters
