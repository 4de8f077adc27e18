"""The 4bit rule: a frozen 4-bit weight is unpacked just before each GEMM that reads it."""
