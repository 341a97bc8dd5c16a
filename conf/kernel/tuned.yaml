# The built-in kernels. null takes the value tuned for the format and the shape.
block: null
stages: null
warpgroups: null
ctas: null
split: true
copy: null # bulk or async, for route=portable

# Kernels of your own: module.function, and its further arguments.
attention: {_target_: null, args: {}}
gdn: {_target_: null, args: {}}
matmul: {_target_: null, args: {}}
