"""The `omnifeed` command, with a file per subcommand."""
