"""Explains the page's words to a reader who has never heard of tuneproof or of these methods, for render.py."""

from tuneproof.leaderboard.schema import ScoreRow

METHODS = {
    "base": ("the untrained model", "The model as it was before any training here."),
    "prompt": ("prompting, no training", "A model as it came, with a better prompt, such as one with examples."),
    "sft": ("supervised fine-tuning", "SFT trains the model to imitate correct answers."),
    "grpo": (
        "reinforcement learning (GRPO)",
        "The model tries each prompt several times, and learns from its better tries.",
    ),
    "ppo": (
        "reinforcement learning (PPO)",
        "The model learns from rewards for its own tries, helped by a second model that predicts them.",
    ),
    "opd": ("on-policy distillation", "In OPD the model writes answers, and a teacher model corrects each token."),
    "dpo": ("preference learning (DPO)", "The model learns from pairs of a better and a worse answer."),
    "ipo": (
        "preference learning (IPO)",
        "The model learns from pairs of answers, with a loss that overfits less than DPO's.",
    ),
    "import": ("trained elsewhere", "Its training cannot be proved, so it is scored but not ranked."),
    "teacher": ("teacher from elsewhere", "Another run learns from this model. It is scored but not ranked."),
    "majority": ("always the commonest answer", "This baseline shows what can be scored without reading the prompt."),
    "chance": ("a random guess", "This baseline shows what luck scores."),
    "words": ("linear model on words", "This baseline shows what a classifier scores with no language model."),
    "control": (
        "control, on shuffled rewards",
        "It trains like its twin on rewards that mean nothing, so what it gains is not owed to the reward.",
    ),
}
"""Each method's name in plain words, and a sentence. A method that is not here goes by its own name."""

TERMS = {
    "Run": "One method with its settings, under the name that the pipeline's author gave it.",
    "Item": "One prompt of the test, which was held out from training.",
    "Score": "The task's measure, such as accuracy, of the model's likeliest replies, averaged over the seeds.",
    "Points": "A difference between scores: from 60% to 65% is 5 points.",
    "Seed": "One repeat of a run, with other random draws. With a single seed, a result holds for that trained "
    "model, and says little of its method.",
    "Lift": "How many points a run gains over another, on the same items.",
    "Significant": "The 95% interval of a difference leaves out zero. It allows for the choice of items, and with "
    "several seeds, for their spread.",
    "Rank": "A run of rank 1 could be the best of the ranked runs: none is clearly ahead, allowing for luck. "
    "The next rank "
    "holds those that could be the best of the rest.",
    "Leader": "The ranked run or baseline with the best score.",
    "Clear winner": "The leader significantly beats every rival.",
    "Tie": "The rivals that the leader does not beat are shown to be within the margin of it.",
    "Undecided": "The leader is not shown to beat some rival, and that rival is not shown to be within the margin.",
    "Parent": "The run whose trained model this one starts from.",
    "Validation": "Other held-out items, used to follow a training and to choose settings, so the test stays unseen.",
    "Sweep": "Several values of a setting were tried, and the best on the validation items was kept.",
    "Proved": "Checks show that the run really trained, and that the trained model is the one that was scored. "
    "They do not say that it improved.",
}

COLUMNS = {
    "Rank": f"{TERMS['Rank']} Baselines, controls, models from elsewhere and runs that lack a seed have none.",
    "Setup": "Runs are ranked together only if they have the same items and grader.",
    "Note": "The run that the conclusion recommends, and the runs whose scores deserve a second look.",
    "Lift over base": "Points gained over the untrained model, with the 95% interval in brackets. "
    "With n.s., for not significant, it may be chance.",
    "Parent": TERMS["Parent"],
    "Lift over parent": "Points gained over the parent, which is what this run's own training added.",
    "Seeds": "How many times the run was repeated, with other random draws.",
    "Gained": "Items that score higher than with the untrained model.",
    "Lost": "Items that score lower than with the untrained model.",
    "Exact p": "How often chance alone would give so uneven a split of gained and lost.",
    "Truncated": "Replies that were cut off at the length limit.",
    "Unparsed": "Replies in which the grader found no answer of the expected form.",
    "Verdict": TERMS["Proved"],
    "Tokens": "The tokens of all the prompts and replies in its training.",
    "Device time": "How long the training took, start-up included, summed over its GPUs.",
    "With its parents": "The same, with the runs that it starts from or is taught by.",
    "Work": "The seconds of the training steps alone, times the cores or cards, with its parents and teachers.",
    "Kept step": "The step whose model each seed kept, because it did best on the validation items.",
    "Fingerprint": "A digest of everything that can change the result.",
}
"""The meaning of the tables' headings."""

CLAIMS = {
    "signal": "It had something to learn",
    "plan": "It trained as planned",
    "weights": "The weights moved",
    "rollouts": "Its samples were its own",
    "scored_model": "The trained model was scored",
    "files": "Its files are intact",
}


def method_key(row: ScoreRow) -> str:
    return {"control": "control", "imported": "import"}.get(row.role, row.method)


def method_words(row: ScoreRow) -> str:
    """Return what a run is, such as "supervised fine-tuning, after warmup"."""
    words = METHODS[key][0] if (key := method_key(row)) in METHODS else row.method
    return f"{words}, after {row.parent}" if row.parent else words
