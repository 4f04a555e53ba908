"""The typed settings (`model`), and how they are gathered from a file, variables and flags (`load`)."""
