"""From one call to its problem and its prepared call. Start with `proxy`."""
