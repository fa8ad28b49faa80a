"""Programs as a file: a header of JSON, and their weights. See docs/reference/formats.md."""
