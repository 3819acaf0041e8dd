"""Supervised fine-tuning: its examples, and its trainer."""
