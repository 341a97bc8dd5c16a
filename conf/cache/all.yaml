# One job for each built-in format.
name: all
