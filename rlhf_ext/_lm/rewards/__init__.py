"""Rewards: functions and classifiers, and how they are loaded and called."""
