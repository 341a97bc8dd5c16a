# HuggingFaceTB/SmolLM2-360M-Instruct, downloaded on first use.
preset: smollm2_360m
