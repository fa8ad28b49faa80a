"""From Dynamo's graphs to the IR."""
