# ibm-granite/granite-3.1-1b-a400m-instruct, downloaded on first use.
preset: granite_1b_a400m
