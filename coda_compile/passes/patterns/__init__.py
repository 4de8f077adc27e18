"""Users' patterns: recording, proving and applying them."""
