"""Dice + cross-entropy, from logits and integer labels."""
