"""Inputs that Feedline wasn't tuned to, through each of its interfaces, beside DataLoader."""
