"""What a warp does with its share of a finished tile."""
