"""The checks that scripts/test-gpu runs. It needs only Python itself."""
