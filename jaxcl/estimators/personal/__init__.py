"""`PersonalizedEnsemble`: votes, contrasts, and each user's resting state."""
