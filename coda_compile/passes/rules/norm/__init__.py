"""Rules that move a norm past its projections, forward and backward."""
