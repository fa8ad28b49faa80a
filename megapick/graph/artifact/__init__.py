"""Programs as a file: a header of JSON, and their weights. docs/formats.md describes it."""
