"""What an attention mask holds, read from the calls that make it."""
