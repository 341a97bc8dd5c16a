# rk4v4 with its keys on the E8 lattice.
name: rk4v4_e8
