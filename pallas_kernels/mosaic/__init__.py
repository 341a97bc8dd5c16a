"""The few GPU instructions that Pallas does not expose, each beside a plain twin for the interpreter."""
