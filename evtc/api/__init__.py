"""The public calls and their plans. Each kind of call only describes its graph; `planner.py` does the rest."""
