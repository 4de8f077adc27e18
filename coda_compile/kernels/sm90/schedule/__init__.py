"""Which tile a cluster takes next, and which k-tiles it needs."""
