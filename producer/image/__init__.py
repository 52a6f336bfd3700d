"""Steps for `map` that decode, resize and augment pictures."""
