"""Rules that give attention the fastest kernel that its mask allows."""
