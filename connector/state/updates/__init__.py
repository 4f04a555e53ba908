"""Everything that can happen to the state, by what it happens to: streams, transactions, offsets and turns."""
