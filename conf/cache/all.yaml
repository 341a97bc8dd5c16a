# One job for each built-in format but rot4_cal and the published baselines.
name: all
