"""The users' words for arithmetic, such as "RMSNorm" or "SwiGLU". Only the report reads them."""
