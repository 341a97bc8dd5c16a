version: 1
format: int8+rot4
layers:
  0: rot4+same
  1: same+int8
  3: same+int8
  7: rot4+same
