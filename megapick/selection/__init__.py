"""From a problem to a choice, by the strategy. Start with `selector`."""
