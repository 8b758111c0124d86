"""The rules of the decisions: the stages whose outcome says what else must run. Each is a pure function.

A decision's worker applies its rule and stores the outcome in its receipt, as `chosen`. planning/expansion.py plans
what follows from that outcome. None of them is ever shown a test score.
"""
