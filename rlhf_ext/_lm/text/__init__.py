"""From prompts to tokens and back, with chat templates."""
