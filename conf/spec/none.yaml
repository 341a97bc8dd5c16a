# Plain decoding.
name: none
