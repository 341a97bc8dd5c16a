"""The `decodelab` command, and one file per experiment: a typed config in, rows out."""
