"""The experts rule: what surrounds the grouped GEMMs of a mixture of experts."""
